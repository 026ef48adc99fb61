import warnings

import pytest

from pipeloom.simulator import InputError, Scenario, load_scenario, simulate
from pipeloom.simulator.formats.importing import ImportOptions
from pipeloom.simulator.formats.megatron_import import read_megatron
from pipeloom.simulator.formats.scenario_file import load_file

SHAPE = "--num-layers 12 --hidden-size 192 --num-attention-heads 6 --seq-length 96 --bf16"
SMALL = f"{SHAPE} --vocab-size 1536"
TP, PP = "--tensor-model-parallel-size", "--pipeline-model-parallel-size"
APPROXIMATE = ImportOptions(approximate=True)
LLAMA_STYLE = (
    "--swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear "
    "--untie-embeddings-and-output-weights --seq-length 4096 --bf16"
)
CONFIG = """\
ENV_VARS:
  LAYERS: 12
MODEL_ARGS:
  --num-layers: ${LAYERS}
  --hidden-size: 192
  --num-attention-heads: 6
  --seq-length: 48
  --merge-file: ${DATA_PATH}/merges.txt
  --pipeline-model-parallel-size: 2
  --pipeline-model-parallel-layout: Et*5\\\\|t*7L
  --num-experts: 6  # A comment.
  --expert-model-parallel-size: 3
  --moe-layer-freq: ([0]*2+[1]*10)
  --recompute-granularity: selective
  --recompute-modules: "[layernorm moe]"
  --sequence-parallel: false
  --bf16: true
  --use-distributed-optimizer:
  --seq-length: 96
TEST_TYPE: regular
"""


def write(folder, text, name="job.sh"):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(text)
    return folder / name


@pytest.mark.parametrize("name", ["model_config.yaml", "pasted"])
def test_a_yaml_config_is_read_as_its_flags(tmp_path, name):
    found, notes = load_file(write(tmp_path, CONFIG, name), ImportOptions())
    assert (found.pp, found.ep, found.dp, found.zero, found.seq_len) == (2, 3, 3, 1, 96)
    assert (found.layer_split, found.recompute) == ((5, 7), ("experts", "norms"))
    assert (found.model.vocab, found.model.dense_layers) == (50_257, 2)
    assert "fewest that hold its layout: 6" in notes[-1]


def test_the_form_of_yaml_cfg_is_read(tmp_path):
    text = (
        "language_model: {num_layers: 12, hidden_size: 192, num_attention_heads: 6, fp8: null,\n"
        "  add_bias_linear: False}\n"
        "model_parallel: {pipeline_model_parallel_size: 2, bf16: True}\n"
        "seq_length: 96\nvocab_size: 1536\nnum_layers_per_virtual_pipeline_stage: 2\n"
    )
    flags = f"{SMALL} {PP} 2 --disable-bias-linear --num-layers-per-virtual-pipeline-stage 2"
    assert load_file(write(tmp_path, text, "gpt.yaml"), ImportOptions()) == read_megatron(flags)


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        (
            "mixtral-8x7b",
            "--num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 "
            "--group-query-attention --num-query-groups 8 --num-experts 8 "
            "--tokenizer-type Llama2Tokenizer",
        ),
        (
            "deepseek-v3",
            "--num-layers 61 --hidden-size 7168 --ffn-hidden-size 18432 --num-attention-heads 128 "
            "--kv-channels 128 --multi-latent-attention --q-lora-rank 1536 --kv-lora-rank 512 "
            "--qk-layernorm --num-experts 256 --moe-router-topk 8 --moe-ffn-hidden-size 2048 "
            "--moe-layer-freq '([0]*3+[1]*58)' --moe-shared-expert-intermediate-size 2048 "
            "--moe-router-score-function sigmoid --vocab-size 129280",
        ),
    ],
)
def test_published_models_have_their_parameters(model, flags):
    imported = read_megatron(f"{LLAMA_STYLE} {flags}").scenario
    assert simulate(imported).parameters == simulate(Scenario(model=model)).parameters


@pytest.mark.parametrize(
    ("flags", "keys"),
    [
        ("", {"flash_attention": True, "zero": 0, "grad_dtype": "fp32"}),
        ("--transformer-impl local", {"flash_attention": False}),
        ("--context-parallel-size 3 --cp-comm-type a2a", {"cp": 3, "cp_exchange": "all_to_all"}),
        ("--fp8-format hybrid --grad-reduce-in-bf16", {"fp8": True, "grad_dtype": "bf16"}),
        ("--use-megatron-fsdp", {"zero": 3}),
        ("--use-megatron-fsdp --data-parallel-sharding-strategy optim_grads", {"zero": 2}),
        ("--use-torch-fsdp2", {"zero": 3}),
        ("--zero-stage 0", {"zero": 0}),
        (f"{TP} 2 --sequence-parallel --tp-comm-overlap", {"tp_overlap": "pipelined"}),
        (f"{TP} 2 {PP} 2", {"scatter_gather": False}),
        (
            "--recompute-granularity full --recompute-method block --recompute-num-layers 5",
            {"recompute": "full", "recompute_layers": 5},
        ),
        ("--recompute-activations --recompute-modules mlp moe", {"recompute": ("mlp",)}),
        ("--step-batch-size-schedule '0:6 2B:18'", {"global_batch_size": 18}),
        (
            "--nproc-per-node 3 --global-batch-size 8 --decrease-batch-size-if-needed",
            {"global_batch_size": 6},
        ),
        (
            "--num-experts 6 --expert-model-parallel-size 2 --expert-tensor-parallel-size 3",
            {"ep": 2, "expert_tp": 3, "dp": 6},
        ),
    ],
)
def test_flags_set_their_keys(flags, keys):
    scenario = read_megatron(f"{SMALL} {flags}").scenario
    assert {key: getattr(scenario, key) for key in keys} == keys
    assert simulate(scenario).step_ms > 0


def test_the_loss_is_fused_only_by_its_flag():
    plain, fused = (
        simulate(read_megatron(f"{SHAPE} --vocab-size 128000 {more}").scenario)
        for more in ("", "--cross-entropy-loss-fusion")
    )
    assert plain.peak_memory_gib[0] > fused.peak_memory_gib[0]


def test_all_that_cannot_be_priced_is_listed_at_once():
    flags = ["--optimizer muon", "--optimizer-cpu-offload", "--cp-comm-type a2a+p2p"]
    text = f"{SMALL} --context-parallel-size 2 {' '.join(flags)}"
    with pytest.raises(InputError, match="Add --approximate") as refusal:
        read_megatron(text)
    notes = " ".join(read_megatron(text, APPROXIMATE).notes)
    assert all(flag.split()[0] in said for flag in flags for said in (notes, str(refusal.value)))


@pytest.mark.parametrize(
    ("header", "launcher", "gpus", "per_node"),
    [
        ("#SBATCH --nodes=3 --ntasks-per-node=4 # -N 9", "srun python", 12, 4),
        ("#SBATCH -N3 -t 0:30:00 --gres=gpu:h100:4", "srun python", 12, 4),
        ("#SBATCH -N 3 -n 12", "srun python", 12, 4),
        ("#SBATCH --nodes 3", "srun --ntasks-per-node 4 python", 12, 4),
        ("#SBATCH -N 3 --gpus-per-node 4", "torchrun --nnodes $(a) --nproc-per-node gpu", 12, 4),
        ("#SBATCH -N 3", "torchrun --nproc_per_node=4", 4, None),
        ("", "mpirun -np 12 python", 12, None),
        ("", "deepspeed --num_nodes 3 --num_gpus 4", 12, 4),
    ],
)
def test_each_launchers_gpus_are_counted(header, launcher, gpus, per_node):
    scenario, notes = read_megatron(f"{header}\n{launcher} pretrain_gpt.py {SMALL}")
    assert (scenario.dp, scenario.gpus_per_node, notes) == (gpus, per_node, [])


@pytest.mark.parametrize(
    "line",
    [
        "source conf/layout.sh",
        '. "$(dirname "$0")/conf/layout.sh"',
        'HERE=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)\nsource ${HERE}/conf/layout.sh',
        "source ~/.bashrc; if [ -f conf/layout.sh ]; then . ./conf/layout.sh; fi",
    ],
)
def test_source_is_followed_beside_the_script(tmp_path, line):
    write(tmp_path, f'source tp.sh\nLAYOUT="{TP} $TP"', "conf/layout.sh")
    write(tmp_path, "TP=3", "conf/tp.sh")
    script = write(tmp_path, f"{line}\ntorchrun pretrain_gpt.py {SMALL} $LAYOUT")
    assert load_file(script, ImportOptions()).content.tp == 3


@pytest.mark.parametrize("name", ["absent.sh", "../outside.sh", "link.sh"])
def test_a_source_that_is_missing_or_out_of_bounds_is_named(tmp_path, name):
    write(tmp_path, f'LAYOUT="{TP} 3"', "outside.sh")
    script = write(tmp_path, f"source {name}\npython a.py {SMALL} $LAYOUT", "data/job.sh")
    (tmp_path / "data/link.sh").symlink_to(tmp_path / "outside.sh")
    with pytest.raises(InputError, match=f"reads {name} with `source`"):
        load_file(script, ImportOptions(within=script.parent))
    found, notes = load_file(script, ImportOptions(approximate=True, within=script.parent))
    assert found.tp == 1 and name in notes[0]


def test_a_script_that_sources_itself_is_refused(tmp_path):
    with pytest.raises(InputError, match="limit"):
        load_scenario(write(tmp_path, "source job.sh"))


def test_nothing_in_a_script_is_run(tmp_path):
    made = tmp_path / "made"
    text = f"touch {made}; A=$(touch {made}); [ `touch {made}` ] && B=1\npython a.py {SMALL}"
    load_file(write(tmp_path, text), ImportOptions())
    assert not made.exists()


def test_approximate_decides_conditions_as_a_bare_start_would():
    script = f'TP=2\nif [ -n "$BIG" ]; then TP=6; fi\npython a.py {SMALL} {TP} $TP {PP} $PP'
    with pytest.raises(InputError, match=r"depends on \$TP"):
        read_megatron(script)
    scenario, notes = read_megatron(script, APPROXIMATE)
    assert (scenario.tp, scenario.pp) == (2, 1)
    assert "$BIG" in notes[0] and "$PP" in notes[1]


@pytest.mark.parametrize("text", ["a: b: [", "#!/bin/bash\nbash other.sh", "pp: 4"])
def test_a_shell_file_without_flags_is_not_called_yaml(tmp_path, text):
    with pytest.raises(InputError, match="has no Megatron flags"):
        load_scenario(write(tmp_path, text))


def test_load_scenario_warns_of_each_note(tmp_path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        load_scenario(write(tmp_path, f"{SMALL} --optimizer sgd"), approximate=True)
    assert "other than Adam" in str(caught[0].message)
