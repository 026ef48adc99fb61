import re
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeloom.simulator import InputError, make_plan, simulate
from pipeloom.simulator.base.errors import LimitError
from pipeloom.simulator.formats.megatron_import import read_megatron
from pipeloom.simulator.formats.megatron_layout import format_layout, parse_layout
from pipeloom.simulator.formats.megatron_script import is_megatron_script

SMALL = (
    "--num-layers 8 --hidden-size 128 --num-attention-heads 4 --seq-length 64 --vocab-size 1024 "
    "--use-flash-attn "
)
SCRIPT = """\
#!/bin/bash
#SBATCH --nodes=8
# Don't use --fp16 here.
GPUS_PER_NODE=8
TP=${TP:-4}
CHECKPOINTS="$(dirname "$0")/checkpoints"
MODEL=(
    --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336
    --num-attention-heads 32 --group-query-attention --num-query-groups 8  # GQA
    # --num-experts 8
    --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
    "--vocab-size 128256" --untie-embeddings-and-output-weights
    --attention-dropout 0.0 --hidden-dropout=0.0
)
PARALLEL="--tensor-model-parallel-size $TP --pipeline-model-parallel-size $((TP / 2)) \\
    --context-parallel-size 1 --sequence-parallel"
if [ -n "$WANDB" ]; then
    PARALLEL="$PARALLEL --wandb-project pretraining"
fi
echo "starting with ${MODEL[@]}"
srun torchrun --nproc_per_node $GPUS_PER_NODE --nnodes $SLURM_NNODES pretrain_gpt.py \\
    "${MODEL[@]}" $PARALLEL \\
    --pipeline-model-parallel-layout "Et*7|(t*9|)*2,t*7L" \\
    --seq-length 8192 --micro-batch-size 1 --global-batch-size 128 --bf16 \\
    --use-distributed-optimizer --overlap-grad-reduce --use-flash-attn \\
    --lr 3e-4 --save $CHECKPOINTS --wandb-exp-name "without --fp16" --in-house-option 2>&1 | tee log
"""


def test_a_launch_script_is_read_as_a_scenario():
    scenario, notes = read_megatron(SCRIPT)
    assert (scenario.tp, scenario.pp, scenario.dp, scenario.virtual_stages) == (4, 2, 8, 2)
    assert (scenario.schedule, scenario.layer_split) == ("Interleaved1F1B", (7, 9, 9, 7))
    assert (scenario.zero, scenario.sequence_parallel, scenario.dtype) == (1, True, "bf16")
    assert simulate(scenario).parameters == 8_030_261_248  # Llama 3 8B.
    assert set(re.findall(r"--[a-z-]+", " ".join(notes[-2:]))) == {
        *("--wandb-project", "--wandb-exp-name"),
        *("--lr", "--save", "--in-house-option"),
    }
    assert "no bearing" in notes[-2] and "--lr" in notes[-2]
    assert "does not know" in notes[-1] and "--in-house-option" in notes[-1]


@pytest.mark.parametrize(
    ("tasks", "launcher", "dp"),
    [(8, "python", 16), (1, "python", 1), (1, "torchrun --nnodes 2 --nproc_per_node 4", 8)],
)
def test_ranks_that_slurm_starts_itself_are_counted(tasks, launcher, dp):
    header = f"#SBATCH --nodes=2\n#SBATCH --ntasks-per-node={tasks}\n"
    assert read_megatron(f"{header}srun {launcher} pretrain_gpt.py {SMALL}").scenario.dp == dp


@pytest.mark.parametrize("parting", [" \\\n  --", "\n--", " \\ \r\n--", " # it's a comment\n--"])
def test_bare_flags_are_read_however_their_lines_end(parting):
    assert read_megatron(SMALL.replace(" --", parting)) == read_megatron(SMALL)


@pytest.mark.parametrize(
    "form",
    [
        "```bash\ntorchrun {}\n```",
        "Our flags (from the wiki):\n{}",
        "{}\n)\n# That's all.",
        "ARGS=(\n{}",
        "DATA=<path to data>\n$ torchrun > log {}",
        "torchrun `# the model` \\\n {}",
        "cat <<EOF > job.sh\ntorchrun {}\nEOF",
    ],
)
def test_flags_are_read_whatever_is_pasted_around_them(form):
    assert read_megatron(form.format(SMALL)) == read_megatron(SMALL)


def test_a_syntax_error_is_noted_with_its_line():
    assert "Line 2 cannot be parsed" in read_megatron(f"{SMALL}\na && ;; b").notes[0]


def test_absent_flags_mean_megatrons_defaults():
    flags = SMALL.replace("--use-flash-attn", "--pipeline-model-parallel-size 2")
    scenario, notes = read_megatron(flags)
    assert (scenario.dtype, scenario.micro_batches, scenario.model.dropout) == ("fp32", 1, 0.1)
    assert not (scenario.p2p_overlap or scenario.dp_overlap or scenario.flash_attention)
    assert "with dp 1" in notes[-1] and "unfused" in notes[0]


def test_scenarios_are_not_taken_for_flags():
    assert is_megatron_script(SCRIPT) and is_megatron_script(SMALL)
    assert not is_megatron_script("pp: 4  # --pipeline-model-parallel-size 4\nmodel: a--num-layers")


@pytest.mark.parametrize(
    ("flags", "split"),
    [
        ("--num-layers 8", (2, 2, 2, 2)),
        ("--num-layers 16 --num-layers-per-virtual-pipeline-stage 2", (2,) * 8),
        ("--num-layers 24 --num-virtual-stages-per-pipeline-rank 2", (3,) * 8),
        ("--num-layers 10 --decoder-last-pipeline-num-layers 1", (3, 3, 3, 1)),
        (
            "--decoder-first-pipeline-num-layers 2 --decoder-last-pipeline-num-layers 0",
            (2, 3, 3, 0),
        ),
        (
            "--num-layers 6 --account-for-embedding-in-pipeline-split "
            "--account-for-loss-in-pipeline-split --num-layers-per-virtual-pipeline-stage 1",
            (0, 1, 1, 1, 1, 1, 1, 0),
        ),
        ("--pipeline-model-parallel-layout Et|(t*3|)*2,tL", (1, 3, 3, 1)),
    ],
)
def test_each_way_to_place_layers(flags, split):
    scenario = read_megatron(f"{SMALL} --pipeline-model-parallel-size 4 {flags}").scenario
    assert make_plan(scenario).layer_split == split


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--fp8-format hybrid", "FP8 matmuls without --bf16"),
        ("--tp-comm-overlap --tensor-model-parallel-size 2", "without --sequence-parallel"),
        ("--recompute-granularity full --recompute-num-layers 2", "recomputed in groups"),
        ("--num-experts 4 --moe-layer-freq [0]*3", "for each of the 8 layers"),
        ("--num-experts 4 --moe-layer-freq [[1]*99999]*99999", "for each of the 8 layers"),
        ("--sequence-paralel", "Did you mean --sequence-parallel"),
        ("--sequence-parallel false", "takes no value"),
        ("--tensor-model-parallel-size $TP", r"depends on \$TP"),
        ("--tensor-model-parallel-size two", "whole number"),
        ("--tensor-model-parallel-size", "needs a value"),
        ("--pipeline-model-parallel-size 3", "8 layers do not divide among 3 ranks"),
        ("--pipeline-model-parallel-layout Ett|ttL", "4 layers, but --num-layers is 8"),
        ("--pipeline-model-parallel-layout Et*8|mL", "multi-token prediction"),
        ("--num-layers-per-virtual-pipeline-stage 1 --pipeline-model-parallel-layout EL", "one of"),
        ("--nproc-per-node 6 --tensor-model-parallel-size 4", "6 GPUs are not a multiple"),
        ("--bf16 --fp16", "not both"),
        ("\ntorchrun other.py --hidden-size 256", "more than one run"),
    ],
)
def test_what_cannot_be_priced_is_refused(flags, reason):
    with pytest.raises(InputError, match=reason):
        read_megatron(SMALL + flags)


def test_a_priced_flag_that_hangs_on_a_branch_is_refused():
    with pytest.raises(InputError, match=r"--bf16 depends on \$MORE"):
        read_megatron(f'if [ "$1" ]; then MORE=--bf16; fi\ntorchrun train.py {SMALL} $MORE')


def test_the_layout_of_deepseek_v3():
    split = parse_layout("Et*3|(tt|)*29,|L")
    assert (len(split), sum(split)) == (32, 61)


@given(st.lists(st.integers(0, 5), min_size=2, max_size=40))
def test_any_split_survives_as_a_layout(split):
    assert parse_layout(format_layout(split)) == tuple(split)


@pytest.mark.parametrize("layout", ["Et*999999999L", "E(t*8000|)*1000L", "Et*" + "9" * 9000])
def test_a_huge_layout_is_refused_before_it_is_written_out(layout):
    with pytest.raises(LimitError):
        parse_layout(layout)


@given(st.text("EtL|(),*039m", max_size=20))
def test_any_layout_is_read_or_refused(text):
    with suppress(InputError):
        split = parse_layout(f"E{text}L")
        assert parse_layout(format_layout((*split, 0))) == (*split, 0)


WORDS = [
    *(word for word in SCRIPT.split() if word.startswith("--") and '"' not in word),
    *("--decoder-first-pipeline-num-layers", "--account-for-loss-in-pipeline-split"),
    *("--num-layers-per-virtual-pipeline-stage", "--num-virtual-stages-per-pipeline-rank"),
    *("--window-size", "--norm-epsilon", "--make-vocab-size-divisible-by"),
]
VALUES = ["", "", "0", "1", "2", "4", "-1", "999999999", "nan", "1e999", "$X", "E|t*8L"]


@given(st.lists(st.tuples(st.sampled_from(WORDS), st.sampled_from(VALUES)), max_size=5))
def test_any_flags_make_a_plan_or_are_refused(more):
    with suppress(InputError):
        scenario = read_megatron(SMALL + " ".join(map(" ".join, more))).scenario
        assert sum(make_plan(scenario).layer_split) == scenario.model.layers
