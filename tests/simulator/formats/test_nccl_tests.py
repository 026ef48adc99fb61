import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeloom.simulator import InputError
from pipeloom.simulator.costs.link_fit import link_constants
from pipeloom.simulator.formats.nccl_tests import parse_nccl_tests
from tests.nccl_outputs import SIZES, as_json, as_text, ring_us


@pytest.mark.parametrize("write", [as_text, as_json])
@pytest.mark.parametrize("kind", ["all_reduce", "all_gather"])
def test_the_rate_and_latency_inside_a_node_are_recovered(write, kind):
    test = parse_nccl_tests(write(kind, hosts=1, gb_s=200, latency_us=20), "out")
    assert test.nodes == 1 and [sample.size_bytes for sample in test.samples] == SIZES
    assert {sample.kind for sample in test.samples} == {kind}
    constants = link_constants(*test)
    assert constants["intra_node_gb_s"] == pytest.approx(200, rel=0.02)
    assert constants["intra_node_latency_us"] == pytest.approx(20, rel=0.02)


def test_a_nodes_rate_is_shared_out_among_its_gpus():
    text = as_text("all_reduce", hosts=2, gb_s=200, latency_us=20)
    constants = link_constants(*parse_nccl_tests(text, "out"))
    assert constants["inter_node_gbit_s"] == pytest.approx(8 * 200 / 8, rel=0.02)
    assert "intra_node_gb_s" not in constants


def test_columns_go_by_the_header():
    """Old versions have no root, an error in place of #wrong, and no redop for a gather."""
    ranks = [line for line in as_text().splitlines() if "Rank" in line]
    header = "# size count type time algbw busbw error time algbw busbw error"
    rows = [f"{size} 1 float {size / 8} 8.0 7.0 0e+00 1 1 1 0e+00" for size in (1024, 4096)]
    test = parse_nccl_tests("\n".join([*ranks, header, *rows]), "out")
    assert [sample.us for sample in test.samples] == [128, 512]


def test_the_out_of_place_time_is_taken():
    first = parse_nccl_tests(as_text(), "out").samples[0]
    assert first.us == pytest.approx(ring_us("all_reduce", 8, SIZES[0], 200, 20), rel=1e-3)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (as_text(wrong=3), "wrong values"),
        (as_json(wrong=3), "wrong values"),
        ("hello", "found 0 timed sizes"),
        ("\n".join(line for line in as_text().splitlines() if "Rank" not in line), "'Rank' lines"),
        (as_text() + "\n8 2 float sum -1 fast 1 1 0 1 1 1 0", "does not fit the header"),
        ('{"results": []}', "not nccl-tests output"),
    ],
    ids=lambda value: value[:20],
)
def test_what_cannot_be_trusted_is_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_nccl_tests(text, "out")


@given(st.data())
def test_a_damaged_output_is_fitted_or_refused(data):
    words = data.draw(st.sampled_from([as_text(), json.dumps(json.loads(as_json()))])).split(" ")
    places = st.sampled_from([index for index, word in enumerate(words) if word])
    damage = st.sampled_from(["", "nan", "0", "0,", "-1", "1e400", "null,", "[],", '"x",', "\n"])
    for place, word in data.draw(st.lists(st.tuples(places, damage), max_size=3)):
        words[place] = word
    with suppress(InputError):
        assert all(
            value > 0 for value in link_constants(*parse_nccl_tests(" ".join(words), "o")).values()
        )
