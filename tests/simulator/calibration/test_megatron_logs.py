import pytest

from pipeloom.simulator import InputError, calibrate
from pipeloom.simulator.calibration.runs import read_runs

ARGUMENTS = {
    "add_bias_linear": False,
    "attention_backend": "AttnBackend.auto",
    "bf16": True,
    "fp16": False,
    "fp8": None,
    "global_batch_size": 48,
    "hidden_size": 1536,
    "mamba_state_dim": 128,
    "micro_batch_size": 2,
    "num_attention_heads": 12,
    "num_layers": 12,
    "num_layers_per_virtual_pipeline_stage": 2,
    "optimizer": "adam",
    "overlap_p2p_comm": True,
    "pipeline_model_parallel_size": 2,
    "recompute_granularity": "selective",
    "recompute_modules": ["mlp", "layernorm"],
    "seq_length": 1024,
    "tensor_model_parallel_size": 3,
    "transformer_impl": "transformer_engine",
    "virtual_pipeline_model_parallel_size": 3,
    "wandb_project": "",
    "world_size": 12,
}
CRASH = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."


def start(**changes):
    return [
        f"{'-' * 24} arguments {'-' * 24}",
        *(f"  {name} {'.' * (48 - len(name))} {v}" for name, v in (ARGUMENTS | changes).items()),
        f"{'-' * 20} end of arguments {'-' * 21}",
        " > padded vocab (size: 50257) with 47 dummy tokens (new size: 50304)",
        "  world_size ................... 1",  # As DeepSpeed prints its own settings.
    ]


def report(at, ms, batch=48, skipped=0):
    return (
        f" [2025-03-04 10:00:00.123456] iteration {at:8d}/    1000 | consumed samples: 96 | "
        f"elapsed time per iteration (ms): {ms:.1f} | global batch size: {batch:5d} | "
        f"number of skipped iterations: {skipped:3d} | number of nan iterations:   0 |"
    )


def memory(rank, mib, after=2):
    return (
        f"[Rank {rank}] (after {after} iterations) memory (MB) | allocated: 1.00 | "
        f"max allocated: {mib:.2f} | reserved: 99999.00 | max reserved: 99999.00"
    )


def reports(times, first=1, **keys):
    return [report(at, ms, **keys) for at, ms in enumerate(times, first)]


STEADY = reports([9000, 700, 600, 600, 600, 299, 301, 300])


@pytest.fixture
def read(tmp_path):
    def runs_in(lines, notes=None):
        (tmp_path / "job.out").write_text("\n".join(lines))
        return read_runs([tmp_path / "job.out"], [] if notes is None else notes)

    return runs_in


@pytest.mark.parametrize(
    "tag", ["", " 11: ", "[default0]:", "[rank0]: ", "[1,0]<stdout>:", "n1 2025-03-04 \x1b[0m"]
)
def test_a_log_gives_the_scenario_the_step_and_the_peak(read, tag):
    lines = [*start(), *STEADY, memory(0, 5120) + memory(6, 6144)]
    [run] = read([tag + line for line in lines])
    scenario = run.source
    assert (scenario.tp, scenario.pp, scenario.dp, scenario.virtual_stages) == (3, 2, 2, 3)
    assert (scenario.model.vocab, scenario.model.mlp_bias) == (50_304, False)
    assert (scenario.recompute, scenario.flash_attention) == (("mlp", "norms"), True)
    assert (run.measured.measured_step_ms, run.measured.measured_peak_gib) == (300, 6)


@pytest.mark.parametrize(
    "lines",
    [
        [*reports([50] * 20, batch=24), *reports([300] * 2, 21)],
        [report(10, 900, 24), report(20, 150, 24), report(30, 200), report(40, 300)],
        [*reports([250] * 20, skipped=1), *reports([300] * 2, 21)],
        [*STEADY, *start(), *reports([9000] * 5, 9), report(14, 300)],
        [*STEADY, *reports([9000] * 5, 3), report(8, 300)],
        [line for line in STEADY for _ in range(2)],
        [line.replace("(ms): 300.0", "(s): 0.30") for line in reports([9000, 300])],
    ],
    ids=["ramp", "mixed-interval", "skipped", "restart", "silent-restart", "repeated", "seconds"],
)
def test_only_steady_iterations_are_timed(read, lines):
    [run] = read([*start(), *lines])
    assert run.measured.measured_step_ms == 300


def test_a_log_that_ends_in_the_ramp_is_priced_at_its_last_batch(read):
    [run] = read([*start(rampup_batch_size=[8, 8, 999]), *reports([900, 150], batch=24)])
    assert (run.source.global_batch_size, run.measured.measured_step_ms) == (24, 150)


def test_a_crash_and_a_retry_with_other_flags_are_two_runs(read):
    crash, retry = read([*start(micro_batch_size=4), memory(0, 9), CRASH, *start(), *STEADY])
    assert (crash.source.micro_batch_size, crash.measured.out_of_memory) == (4, True)
    assert crash.measured.measured_peak_gib is None and not retry.measured.out_of_memory


def test_a_log_of_2021_is_priced_as_that_version_ran(read):
    old = start(checkpoint_activations=True, scatter_gather_tensors_in_pipeline=True)
    [run] = read([line for line in old if "transformer_impl" not in line] + STEADY)
    assert (run.source.flash_attention, run.source.scatter_gather) == (False, True)
    assert run.source.recompute == "full"


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (STEADY, "lacks Megatron's printed arguments"),
        ([*start(), STEADY[0]], "no steady iteration"),
    ],
)
def test_a_log_without_a_part_says_which(read, lines, cause):
    with pytest.raises(InputError, match=f"job.out: .*{cause}"):
        read(lines)


def test_calibration_takes_a_log_and_notes_what_it_cannot_price(tmp_path):
    (log := tmp_path / "job.log").write_text("\n".join(start(optimizer="muon") + STEADY))
    found = calibrate([log], device="a100-80gb")
    assert found.error_after < found.error_before
    assert any("other than Adam" in note for note in found.notes)
