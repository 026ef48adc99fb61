from pathlib import Path

import pytest

from pipeloom.simulator import InputError
from pipeloom.simulator.slurm.options import (
    Resources,
    parse_launcher,
    parse_options,
    sbatch_options,
)


@pytest.mark.parametrize(
    ("typed", "argument"),
    [
        ("--time=1:00", "--time=1:00"),
        (" --time  1:00 ", "--time=1:00"),
        ("time=1:00", "--time=1:00"),
        ("-p gpu", "-pgpu"),
        ("--hold", "--hold"),
        ("--comment=a=b; $(c)", "--comment=a=b; $(c)"),
    ],
)
def test_an_option_as_people_type_it_is_one_argument(typed, argument):
    assert parse_options([typed]) == (argument,)


@pytest.mark.parametrize("typed", ["", "--", "job.sh", ":", "--output=x", "-N2", "--wrap x", "-W"])
def test_what_would_change_the_job_itself_is_refused(typed):
    with pytest.raises(InputError, match="--sbatch-option"):
        parse_options([typed])


def test_a_launcher_is_checked_before_anything_starts(monkeypatch):
    monkeypatch.setenv("PATH", "")
    for name, typed, cause in [
        ("slurn", None, "Did you mean 'slurm'"),
        ("local", ["--hold"], "needs --launcher slurm"),
        ("Slurm", None, "`sbatch`, which is not on PATH"),
    ]:
        with pytest.raises(InputError, match=cause):
            parse_launcher(name, typed)


def test_the_operators_way_to_ask_for_gpus_and_cores_replaces_the_default():
    def options(*given):
        return set(sbatch_options(Resources.of(16, 8, True), given, Path("/a"), Path("/a/log")))

    assert {"--nodes=2", "--gpus-per-node=8", "--exclusive"} <= options()
    assert options() - options("--gres=gpu:h100:8", "-c64") == {"--gpus-per-node=8", "--exclusive"}
