import json

import pytest

from pipeloom.simulator import InputError, simulate
from pipeloom.simulator.formats.importing import ImportOptions
from pipeloom.simulator.formats.scenario_file import load_file, read_scenario

# One run as three releases spell it.
FIRST = """
[model]
name = "llama3"
flavor = "70B"
norm_type = "fused_rmsnorm"
[training]
batch_size = 8
seq_len = 8192
warmup_steps = 10
data_parallel_degree = 3
tensor_parallel_degree = 2
enable_float8_linear = true
compile = true
[experimental]
pipeline_parallel_degree = 4
pipeline_parallel_schedule = "interleaved_1f1b"
pipeline_parallel_microbatches = 8
enable_async_tensor_parallel = true
[activation_checkpoint]
mode = "full"
"""
MIDDLE = """
[model]
name = "llama3"
flavor = "70B"
converters = "float8"
[training]
batch_size = 8
seq_len = 8192
compile = true
[parallelism]
data_parallel_shard_degree = 3
tensor_parallel_degree = 2
pipeline_parallel_degree = 4
pipeline_parallel_schedule = "Interleaved1F1B"
enable_async_tensor_parallel = true
[activation_checkpoint]
mode = "full"
[float8]
filter_fqns = "output"
"""
LAST = (
    MIDDLE.replace("batch_size", "local_batch_size")
    .replace("compile = true", "")
    .replace('"float8"', '["quantize.linear.float8"]')
    .replace(
        "[float8]", '[compile]\nenable = true\ncomponents = ["model"]\n[quantize.linear.float8]'
    )
)
SMALL = '[model]\nname = "llama3"\nflavor = "8B"\n[training]\nlocal_batch_size = 6\n'


def read(text, name="run.toml", **options):
    return read_scenario(text, name, ImportOptions(**options))


def command(*overrides, **options):
    line = "NGPU=8 ./run_train.sh --model.name llama3 --model.flavor 8B " + " ".join(overrides)
    return read(line, "text", **options)


@pytest.mark.parametrize("text", [FIRST, MIDDLE, LAST])
def test_each_releases_config_gives_the_same_scenario(text):
    scenario, notes = read(text)
    assert notes == []
    assert scenario.to_dict().items() >= {
        "model": "llama3.1-70b", "framework": "torchtitan", "seq_len": 8192,
        "tp": 2, "pp": 4, "dp": 3, "zero": 2, "micro_batch_size": 1, "micro_batches": 8,
        "schedule": "Interleaved1F1B", "layer_split": [10, 11, 10, 10, 10, 10, 10, 9],
        "recompute": "full", "fp8": True, "compile": True,
        "sequence_parallel": True, "tp_overlap": "pipelined",
    }.items()  # fmt: skip
    assert simulate(scenario).plan.setup.gpus == 24


def test_absent_keys_mean_torchtitans_defaults():
    scenario, notes = read(SMALL)
    assert (scenario.zero, scenario.micro_batch_size, scenario.micro_batches) == (3, 6, 1)
    assert (scenario.seq_len, scenario.recompute, scenario.recompute_layers) == (2048, "full", 16)
    assert "--dp" in notes[0]
    assert read(SMALL, overrides={"dp": 16}).content.dp == 16


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("--training.seq-len=4096 --compile.enable", {"seq_len": 4096, "compile": True, "dp": 8}),
        ("--compile.enable --compile.no-enable", {"compile": False}),
        ("--parallelism.data_parallel_replicate_degree 8", {"zero": 0, "dp": 8}),
        ("--parallelism.fsdp_reshard_after_forward never", {"zero": 2}),
        ("--parallelism.context_parallel_degree 4", {"cp": 4, "dp": 2}),
        ("--training.global_batch_size 128", {"global_batch_size": 128, "micro_batch_size": 8}),
        ("--activation_checkpoint.selective_ac_option op", {"recompute": "selective"}),
        (
            "--parallelism.pipeline_parallel_degree 2 --parallelism.pipeline_parallel_schedule "
            "ZBVZeroBubble --parallelism.pipeline_parallel_split_points "
            "layers.7,layers.16,layers.25",
            {"schedule": "ZBV", "layer_split": [7, 9, 9, 7], "recompute_layers": [3, 4, 4, 3]},
        ),
        (
            "--model.name deepseek_v3 --model.flavor 16B --parallelism.expert_parallel_degree 4",
            {"ep": 4, "expert_tp": 1},
        ),
    ],
)
def test_a_command_lines_overrides_are_read(overrides, expected):
    scenario, _ = command(overrides)
    assert scenario.to_dict().items() >= expected.items()
    assert simulate(scenario).plan.setup.gpus == 8


@pytest.mark.parametrize(
    "launch",
    [
        'NGPU=16 CONFIG_FILE="./train_configs/small.toml" ./run_train.sh',
        "#SBATCH --nodes=2\nCONFIG_FILE=${CONFIG_FILE:-small.toml}\nsrun torchrun --nnodes 2 "
        "--nproc_per_node 8 -m torchtitan.train --job.config_file ${CONFIG_FILE}",
    ],
)
def test_a_scripts_overrides_win_over_the_config_beside_it(launch, tmp_path):
    script = tmp_path / "launch.sh"
    script.write_text(f'{launch} \\\n  --training.local_batch_size 3 "$@"\n')
    with pytest.raises(InputError, match=r"small\.toml, but there is no such"):
        load_file(script, ImportOptions())
    (tmp_path / "small.toml").write_text(SMALL)
    scenario, _ = load_file(script, ImportOptions())
    assert (scenario.model, scenario.dp, scenario.micro_batch_size) == ("llama3.1-8b", 16, 3)


def test_a_named_config_of_torchtitan_takes_overrides():
    line = "MODULE=llama3 CONFIG=llama3_70b NGPU=32 ./run_train.sh activation-checkpoint:none"
    scenario, _ = read(line, "text")
    assert (scenario.tp, scenario.dp, scenario.seq_len, scenario.recompute) == (8, 4, 8192, "none")


def test_what_cannot_be_priced_is_listed_at_once_or_left_out():
    overrides = (
        "--training.enable_cpu_offload --parallelism.data_parallel_replicate_degree 2",
        "--parallelism.tensor_paralel_degree 2",
    )
    with pytest.raises(InputError, match=r"hybrid sharding.*offloading.*paralel.*--approximate"):
        command(*overrides)
    assert len(command(*overrides, approximate=True).notes) == 3


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        (json.dumps({"zero_optimization": {"stage": 3}}), "ds.json", "a DeepSpeed config"),
        ("from torchtitan.trainer import Trainer\n", "config.py", "runs no code"),
        ("torchrun -m torchtitan.train --module mine --config big", "text", "runs no code"),
        (SMALL.replace("llama3", "llama4"), "run.toml", "by --model"),
        (SMALL + 'seq_len = "long"', "run.toml", "seq_len"),
        ("./run_train.sh --model.flavor 8B --training.seq_len $LONG", "text", "LONG, which"),
    ],
)
def test_what_cannot_be_read_gets_a_true_message(text, name, message):
    with pytest.raises(InputError, match=message):
        read(text, name)
