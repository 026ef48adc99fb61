import json

import pytest

from pipeloom.simulator import InputError
from pipeloom.simulator.engine.timeline_file import timeline_from_dict, timeline_to_dict
from tests.paths import TESTS

_SAMPLES = {1: "v1/run/timelines/step-000002-dp0.json", 2: "v2/timeline.json"}


def _sample(version):
    return json.loads((TESTS / "samples" / _SAMPLES[version]).read_text())


@pytest.mark.parametrize("version", _SAMPLES)
def test_each_version_opens_whole(version):
    stored = _sample(version)
    timeline = timeline_from_dict(stored)
    assert stored["format_version"] == version and bool(timeline.collectives) == (version == 2)
    assert json.loads(json.dumps(timeline_to_dict(timeline))) == stored | {"format_version": 2}


def test_a_newer_timeline_is_refused():
    with pytest.raises(InputError, match="this timeline has format version 3"):
        timeline_from_dict(_sample(2) | {"format_version": 3})
