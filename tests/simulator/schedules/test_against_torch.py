"""torch's own lists, priced by our simulator, and read back as a user's schedule file."""

from dataclasses import replace
from functools import cache
from itertools import product

import pytest
from torch.distributed.pipelining._schedule_visualizer import get_schedule_ops

from pipeloom.simulator import InputError, Scenario, compare, make_plan, simulate
from pipeloom.simulator.engine.scorer import score
from pipeloom.simulator.planning.drafts import draft_schedule
from pipeloom.simulator.schedules import SCHEDULES
from pipeloom.simulator.schedules.jobs import Job
from pipeloom.simulator.spec.resolver import resolve

# torch's listing of 1F1B misnumbers the last rank; ours is compared with Paddle's instead.
TORCH_NAMES = {
    "FThenB": "GPipe",
    "Interleaved1F1B": "Interleaved1F1B",
    "LoopedBFS": "LoopedBFS",
    "InterleavedZeroBubble": "InterleavedZeroBubble",
    "ZBV": "ZBVZeroBubble",
    "DualPipeV": "DualPipeV",
}


@cache
def torch_actions(schedule, pp, virtual_stages, micro_batches):
    return get_schedule_ops(TORCH_NAMES[schedule], pp, micro_batches, virtual_stages)


def torch_jobs(*shape):
    rows = [
        [str(action) for cell in row if cell for action in cell.sub_actions or [cell]]
        for row in torch_actions(*shape)
    ]
    return [[Job.parse(text) for text in row if "_" not in text] for row in rows]


def cost_settings(stages):
    uneven = [1 + (7 * stage % 5) / 4 for stage in range(stages)]
    yield {}
    yield {"costs": {"forward_ms": 3, "backward_input_ms": 4, "p2p_ms": 0.7}}
    yield {"costs": {"backward_weight_ms": 2.5, "p2p_ms": 2}, "p2p_overlap": False}
    yield {"costs": {"forward_ms": uneven, "backward_weight_ms": uneven[::-1], "p2p_ms": 0.2}}


@pytest.mark.parametrize("schedule", TORCH_NAMES)
def test_no_slower_than_torchs_list(schedule):
    compared = 0
    stage_counts = SCHEDULES[schedule].virtual_stages[:2]
    for pp, virtual_stages, micro_batches in product((2, 3, 4), stage_counts, (1, 3, 6, 8, 10, 15)):
        try:
            theirs = torch_jobs(schedule, pp, virtual_stages, micro_batches)
        except ValueError:  # torch refuses this number of micro-batches.
            continue
        shape = {"pp": pp, "virtual_stages": virtual_stages, "micro_batches": micro_batches}
        for keys in cost_settings(pp * virtual_stages):
            ours = draft_schedule(resolve(Scenario(schedule=schedule, **shape, **keys)))
            assert score(ours) <= score(replace(ours, jobs=theirs)) + 1e-9, (shape, keys)
            compared += 1
    assert compared >= 40


@pytest.mark.parametrize("schedule", ["InterleavedZeroBubble", "DualPipeV"])
def test_torchs_csv_is_a_schedule(schedule, tmp_path):
    path = tmp_path / "theirs.csv"
    rows = torch_actions(schedule, 2, 2, 6)  # With blank cells, or with overlapped pairs.
    path.write_text("\n".join(",".join(str(cell or "") for cell in row) for row in rows))
    result = simulate(make_plan(Scenario(schedule=path, costs={"p2p_ms": 0.3})))
    assert [list(jobs) for jobs in result.plan.jobs] == torch_jobs(schedule, 2, 2, 6)
    shape = {"pp": 2, "virtual_stages": 2, "micro_batches": 6}
    assert shape.items() <= result.scenario.to_dict().items()
    both = compare(result.scenario, [schedule, str(path)]).results
    assert [each.step_ms for each in both] == [result.step_ms] * 2
    with pytest.raises(InputError, match=r"pp is 4, but .* has 2"):
        make_plan(Scenario(schedule=path, pp=4))
