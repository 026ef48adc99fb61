"""A Slurm script that carries a plan and runs it under torchrun.

No text of the user's reaches the shell: the plan travels as base64, and the rest is numbers.
"""

import base64
import gzip
import json

from pipeloom.simulator.base.errors import InputError, LimitError
from pipeloom.simulator.base.limits import MIB
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.plan.plan_file import plan_to_dict
from pipeloom.simulator.spec.mesh import ranks_per_node
from pipeloom.simulator.spec.runnable import check_runnable
from pipeloom.simulator.spec.transformers_limits import check_model_runs

_MAX_SCRIPT_BYTES = 4 * MIB  # Slurm's default `max_script_size`.

_SCRIPT = """\
#!/bin/bash
#SBATCH --job-name=pipeloom
#SBATCH --nodes={nodes}
#SBATCH --ntasks-per-node=1
{resources}
#
# Runs a plan for {ranks} ranks: {mesh}. \
The plan is packed below.
# Submit from a folder that every node can read, in an environment that has Pipeloom.
# Arguments after the script go to the run:
#   sbatch --partition=NAME --time=1:00:00 SCRIPT --steps 1000 --data corpus.txt --out runs/first
set -euo pipefail

plan="$PWD/plan-$SLURM_JOB_ID.json"
base64 --decode <<'END_OF_PLAN' | gunzip > "$plan"
{packed_plan}END_OF_PLAN

head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

srun --kill-on-bad-exit=1 torchrun \\
  --nnodes {nodes} \\
  --nproc-per-node {per_node} \\
  --rdzv-backend c10d \\
  --rdzv-id "$SLURM_JOB_ID" \\
  --rdzv-endpoint "$head_node:${{MASTER_PORT:-29500}}" \\
  -m pipeloom.executor run "$plan" "$@"
"""


def resource_options(per_node: int, on_gpus: bool) -> list[str]:
    # Without --exclusive, many clusters would give all of a node's ranks a single core.
    return ["--exclusive", *([f"--gpus-per-node={per_node}"] if on_gpus else [])]


def slurm_script(plan: Plan) -> str:
    setup = plan.setup
    per_node = ranks_per_node(setup.gpus, setup.gpus_per_node)
    resources = resource_options(per_node, on_gpus=setup.device.name != "cpu")
    packed = gzip.compress(json.dumps(plan_to_dict(plan)).encode(), mtime=0)
    script = _SCRIPT.format(
        mesh=str(setup.mesh).replace("×", "x"),
        setup=setup,
        ranks=setup.gpus,
        nodes=setup.gpus // per_node,
        per_node=per_node,
        resources="\n".join(f"#SBATCH {option}" for option in resources),
        packed_plan=base64.encodebytes(packed).decode(),
    )
    if len(script) > _MAX_SCRIPT_BYTES:
        raise LimitError(
            "cannot export to slurm: with this many jobs the script is over Slurm's limit of "
            "4 MiB. Save the plan, and run `torchrun ... -m pipeloom.executor run plan.json`."
        )
    return script


def slurm_refusal(plan: Plan) -> str | None:
    setup = plan.setup
    try:
        check_runnable(setup)
        if setup.model and setup.model.extended_keys:
            check_model_runs(setup.model, setup)
    except InputError as error:
        return str(error)
    per_node = ranks_per_node(setup.gpus, setup.gpus_per_node)
    if setup.costs is None and per_node < min(setup.gpus, setup.gpus_per_node):
        return (
            f"torchrun starts as many ranks on every node, and {setup.gpus} GPUs do not fill "
            f"nodes of {setup.gpus_per_node}. Set gpus_per_node to {per_node}, so that the "
            "prediction is for the layout that runs."
        )
    return None
