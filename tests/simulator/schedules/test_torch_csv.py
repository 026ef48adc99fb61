import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from pipeloom.simulator import InputError, Scenario, make_plan
from pipeloom.simulator.formats.targets import export
from pipeloom.simulator.schedules import SCHEDULES
from pipeloom.simulator.schedules.torch_csv import format_csv, jobs_in, parse_csv
from tests.random_plans import random_draft
from tests.ranks import run_on_ranks

MICRO_BATCHES = 5


def model_and_batch(stage_count):
    torch.manual_seed(0)
    stages = [
        torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.Tanh()) for _ in range(stage_count)
    ]
    return stages, torch.randn(2 * MICRO_BATCHES, 6), torch.randn(2 * MICRO_BATCHES, 6)


def run_in_torch(path, placement):
    from torch.distributed.pipelining import PipelineStage
    from torch.distributed.pipelining.schedules import _PipelineScheduleRuntime

    modules, inputs, targets = model_and_batch(len(placement))
    own = [index for index, rank in enumerate(placement) if rank == dist.get_rank()]
    stages = [PipelineStage(modules[i], i, len(placement), torch.device("cpu")) for i in own]
    runtime = _PipelineScheduleRuntime(stages, MICRO_BATCHES, loss_fn=torch.nn.functional.mse_loss)
    runtime._load_csv(path)
    runtime.step(*[inputs] * (0 in own), target=targets if len(placement) - 1 in own else None)
    return {index: [parameter.grad for parameter in modules[index].parameters()] for index in own}


# Under a model's costs Auto splits only some of a stage's backwards.
AUTO = {"schedule": "Auto", "model": "llama3-8b", "auto_budget_s": 0}


@pytest.mark.parametrize("keys", [*({"schedule": name} for name in SCHEDULES), AUTO], ids=str)
def test_torch_runs_the_export_with_the_gradients_of_one_process(keys, tmp_path):
    plan = make_plan(Scenario(pp=2, micro_batches=MICRO_BATCHES, **keys))
    path = tmp_path / "schedule.csv"
    path.write_text(export(plan, "torch-csv").text)
    first, second = run_on_ranks(2, run_in_torch, str(path), plan.placement)
    modules, inputs, targets = model_and_batch(len(plan.stages))
    torch.nn.functional.mse_loss(torch.nn.Sequential(*modules)(inputs), targets).backward()
    expected = {i: [p.grad for p in module.parameters()] for i, module in enumerate(modules)}
    torch.testing.assert_close(first | second, expected)


def test_forwards_out_of_order_on_the_last_stage_are_refused(tmp_path):
    path = tmp_path / "own.csv"
    path.write_text("0F0,0F1,0B0,0B1\n1F1,1F0,1B0,1B1\n")
    with pytest.raises(InputError, match="runs 1F1 before 1F0"):
        export(make_plan(Scenario(schedule=path)), "torch-csv")


@pytest.mark.parametrize("seed", range(10))
def test_any_job_order_is_read_back(seed):
    jobs = random_draft(seed).jobs
    assert jobs_in(parse_csv(format_csv(jobs), "file")) == jobs


def test_the_lowered_form_and_overlapped_cells_are_read():
    rows = parse_csv("0UNSHARD,0F0,,0SEND_F0,(0F1;0B0)OVERLAP_F_B,0REDUCE_GRAD\n", "file")
    assert [str(action) for action in rows[0]] == ["0F0", "0SEND_F0", "0F1", "0B0"]


CELL_PIECES = [*'019FBIW,;()"\n\t \0é', "OVERLAP_F_B", "SEND_F", "sep="]


@given(st.lists(st.sampled_from(CELL_PIECES), max_size=30).map("".join))
def test_any_text_is_read_or_refused_with_its_line(text):
    try:
        rows = parse_csv(text, "file")
    except InputError as error:
        assert str(error).startswith("file, line ")
    else:
        assert all(rows)
