"""The memory that `--verify` takes on rank 0, beside that rank's share of the plan."""

from pipeloom.simulator.engine.memory import peak_memory_gib
from pipeloom.simulator.planning.planner import make_draft
from pipeloom.simulator.spec.device import Device
from pipeloom.simulator.spec.framework import OWN_FRAMEWORK
from pipeloom.simulator.spec.lora import LORA_KEYS
from pipeloom.simulator.spec.models.model import Model
from pipeloom.simulator.spec.resolver import resolve
from pipeloom.simulator.spec.scenario import Scenario

_KEPT_KEYS = ("model", "seq_len", "micro_batch_size", "dtype", "flash_attention", *LORA_KEYS)


def verify_gib(scenario: Scenario, model: Model, device: Device) -> float:
    """Return the whole model's weights and gradients, and one micro-batch's activations."""
    kept = {key: getattr(scenario, key) for key in scenario.model_fields_set & {*_KEPT_KEYS}}
    alone = Scenario(**kept, micro_batches=1, framework=OWN_FRAMEWORK)
    draft = make_draft(resolve(alone, model=model, device=device))
    return max(peak_memory_gib(draft)) - draft.costs.ranks[0].resident_gib["optimizer_state"]
