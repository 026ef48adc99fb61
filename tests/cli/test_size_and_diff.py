import pytest

from pipeloom.simulator import Scenario, diff, size

TINY = {"model": "tiny", "tp": 1, "schedule": "1F1B", "global_batch_size": 8, "tokens": "1B"}
FLAGS = "--model tiny --tp 1 --schedule 1F1B --global-batch-size 8 --tokens 1B"


def test_size_prints_the_functions_result(pipeloom):
    done = pipeloom(f"size {FLAGS} --gpus 2,1 --days 100 --json")
    assert done.json == size(Scenario(**TINY), [1, 2], days=100).to_dict()
    assert "Searching on 2 GPUs" in done.err
    shown = pipeloom(f"size {FLAGS} --gpus 1,2 --gpu-hour-price 2").out
    assert all(words in shown for words in ("Days", "GPU hours", "Cost", "It fits on 1 GPU."))


def test_diff_takes_scenarios_and_plans_and_applies_flags_to_both(pipeloom, tmp_path):
    a, b, plan = (tmp_path / name for name in ("a.yaml", "b.yaml", "plan.json"))
    a.write_text("model: tiny\npp: 2\n")
    b.write_text("model: tiny\npp: 2\nschedule: ZBH1\ntokens: 1B\n")
    first = Scenario(model="tiny", pp=2, seq_len=64)
    expected = diff(first, first.replace(schedule="ZBH1", tokens="1B")).to_dict()
    assert pipeloom("diff", a, b, "--seq-len 64 --json").json == expected
    pipeloom("plan", a, "-o", plan)
    shown = pipeloom("diff", plan, b).out
    assert all(words in shown for words in ("B: ZBH1", "idle: waiting", "activations", "B is "))


@pytest.mark.parametrize(
    ("command", "cause"), [("diff", "two scenario files"), ("size --model tiny --gpus 8x", "8x")]
)
def test_bad_input_exits_with_2(pipeloom, command, cause):
    done = pipeloom(command)
    assert done.status == 2
    assert cause in done.err


@pytest.mark.parametrize("command", ["plan", "export --to torch-csv"])
def test_a_plan_on_stdout_warns_on_stderr(pipeloom, command):
    assert "does not fit" in pipeloom(f"{command} --model llama3-8b").err
