"""Any causal language model of `transformers`, cut into a plan's stages, with or without LoRA.

The modules of this folder need the extra `hf`, and take seconds to import. This one does not.
"""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from pipeloom.simulator.base.errors import InputError, UnpricedModelError
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.planning.lowering import lower
from pipeloom.simulator.planning.planner import make_draft, plan_as_run
from pipeloom.simulator.spec.resolver import resolve
from pipeloom.simulator.spec.scenario import Scenario
from pipeloom.simulator.spec.transformers_limits import check_transformers_keys

if TYPE_CHECKING:
    from pipeloom.executor.models.hf.model import TransformersModel


def transformers_model(plan: Plan | Scenario, *, seed: int = 0) -> "TransformersModel":
    """Return a plan's model as `transformers` implements it, ready for a `Pipeline`.

    The result has `plan`, `build_stage`, `loss_fn`, `count` and `tied`. A scenario is planned
    first, even if the simulator cannot price its model. `seed` draws the weights that the model
    does not bring. A model that cannot be cut into these stages raises `InputError`.
    """
    if isinstance(plan, Scenario):
        plan = plan_any_model(plan)
    if not isinstance(plan, Plan):
        found = type(plan).__name__
        raise InputError(f"transformers_model takes a Plan or a Scenario, not a {found}.")
    check_transformers_keys(plan.setup)
    if plan.setup.lora_rank:
        _check_installed("lora_rank: LoRA", "lora_rank", "transformers", "peft")
    _check_installed("model: this model", "model", "transformers")
    from pipeloom.executor.models.hf.model import TransformersModel

    return TransformersModel.checked(plan, seed)


def plan_any_model(scenario: Scenario) -> Plan:
    """Like `plan_as_run`. A family that only `transformers` knows is priced as a Llama."""
    try:
        return plan_as_run(scenario)
    except UnpricedModelError as error:
        _check_installed(f"{error} Such a model", "model", "transformers")
    from pipeloom.executor.models.hf.stand_in import stand_in_model

    return lower(make_draft(resolve(scenario, model=stand_in_model(str(scenario.model)))))


def _check_installed(what: str, key: str, *libraries: str) -> None:
    for library in libraries:
        if find_spec(library) is None:
            raise InputError(
                f"{what} runs through {library}, which is not installed. "
                "Install it with: pip install 'pipeloom[hf]'",
                key,
            )
