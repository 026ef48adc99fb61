"""How many GPUs a launch script starts: by torchrun, DeepSpeed, mpirun, srun or `#SBATCH`."""

import re
from collections.abc import Mapping, Sequence

_SBATCH_LINE = re.compile(r"^#SBATCH[ \t]([^#\n]*)", re.MULTILINE)
# A count may follow a kind, as in gpu:h100:8, or start a range, as in 2-4 or 2:4.
_OPTION = re.compile(
    r"(?<!\S)(--[\w-]++|-np|-[NnG])[= \t]*+(?:[A-Za-z][\w.-]*+:)*+([1-9][0-9]{0,8})(?=[-:,\s]|$)"
)
_SLURM_VARIABLES = {
    ("--nodes", "-N"): ("SLURM_NNODES", "SLURM_JOB_NUM_NODES"),
    ("--gpus-per-node",): ("SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE"),
    ("--gres",): ("SLURM_GPUS_ON_NODE",),
    ("--ntasks-per-node", "--tasks-per-node"): ("SLURM_NTASKS_PER_NODE",),
    ("--ntasks", "-n", "-np", "--np"): ("SLURM_NTASKS", "SLURM_NPROCS"),
    ("--gpus", "-G"): ("SLURM_GPUS",),
}


def slurm_variables(text: str) -> dict[str, str]:
    """Return what Slurm would set for a script's `#SBATCH` lines."""
    variables = _as_variables(_counts(" ".join(_SBATCH_LINE.findall(text))))
    if {"SLURM_NNODES", "SLURM_NTASKS_PER_NODE"} <= variables.keys():
        tasks = int(variables["SLURM_NNODES"]) * int(variables["SLURM_NTASKS_PER_NODE"])
        variables.setdefault("SLURM_NTASKS", str(tasks))
    return variables


def gpu_count(words: Sequence[str], variables: Mapping[str, str]) -> tuple[int | None, int | None]:
    """Return the GPUs of the launcher's words, and on several nodes, the GPUs of each."""
    line = " ".join(words).replace("_", "-")
    options = _counts(line)
    own = _as_variables(options)  # srun's options win over sbatch's.
    known = {
        k: int(v) for k, v in {**variables, **own}.items() if re.fullmatch("[1-9][0-9]{0,8}", v)
    }
    nodes = options.get("--nnodes") or options.get("--num-nodes") or known.get("SLURM_NNODES")
    per_node = options.get("--nproc-per-node") or options.get("--num-gpus")
    if "--nproc-per-node" in line:
        per_node = per_node or known.get("SLURM_GPUS_ON_NODE")
        nodes = nodes if "--nnodes" in line else 1
    if not (per_node and nodes):
        if "WORLD_SIZE" in known:
            return known["WORLD_SIZE"], None
        # Slurm or mpirun starts the ranks itself. One task per node is most likely a launcher.
        tasks = known.get("SLURM_NTASKS_PER_NODE", 1)
        total = known.get("SLURM_NTASKS", 0) if tasks == 1 or "SLURM_NTASKS" in own else 0
        if total > (nodes or 1) and "--nproc-per-node" not in line:
            return total, total // nodes if nodes and nodes > 1 and not total % nodes else None
        per_node = per_node or (tasks if tasks > 1 else known.get("SLURM_GPUS_ON_NODE"))
    if per_node and nodes:
        return per_node * nodes, per_node if nodes > 1 else None
    return known.get("SLURM_GPUS"), None


def _counts(line: str) -> dict[str, int]:
    return {option: int(count) for option, count in _OPTION.findall(line)}


def _as_variables(options: Mapping[str, int]) -> dict[str, str]:
    return {
        name: str(options[option])
        for spellings, names in _SLURM_VARIABLES.items()
        for option in spellings
        if option in options
        for name in names
    }
