"""What the Paddle export cannot write, and the switches that Paddle sets itself."""

from collections.abc import Iterator, Mapping

from pipeloom.simulator.base.wording import setting
from pipeloom.simulator.spec.setup import Setup


def settings_beyond_layout(setup: Setup) -> dict[str, object]:
    """Return the settings that neither a job order nor the degrees of tp, pp and dp can hold."""
    is_plain = {
        "cp": setup.cp == 1,
        "ep": setup.ep == 1,
        "expert_tp": setup.expert_tp in (None, setup.tp),
        "ep_overlap": not setup.ep_overlap,
        "zero": setup.zero <= 1,
        "fp8": not setup.fp8,
        "grad_dtype": setup.grad_dtype == "fp32",
        "tp_overlap": setup.tp_overlap != "pipelined",
        "recompute": isinstance(setup.recompute, str),
        "recompute_layers": setup.recompute_layers is None,
        "lora_rank": setup.lora_rank is None,
    }
    return {key: getattr(setup, key) for key, plain in is_plain.items() if not plain}


def listed(settings: Mapping[str, object]) -> str:
    return ", ".join(setting(key, value) for key, value in settings.items())


def obstacles(setup: Setup) -> Iterator[str]:
    if setup.compile:
        yield "Paddle cannot run the layers under torch.compile. Remove compile."
    if settings := settings_beyond_layout(setup):
        yield f"the Paddle export does not write {listed(settings)}."
    if setup.tp_overlap == "paddle" and setup.schedule != "1F1B":
        yield (
            f"Paddle overlaps backward and forward only under 1F1B, not {setup.schedule}. "
            "Change the schedule, or use tp_overlap: weight_grad."
        )


def switches(setup: Setup) -> Iterator[tuple[str, object, str]]:
    """Those of Paddle 3."""
    if setup.pp > 1:
        yield "p2p_overlap", False, "no longer takes enable_send_recv_overlap"
