"""What `fp8` needs of the other keys and of the device."""

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.spec.setup import Setup


def check_fp8(setup: Setup) -> None:
    if not setup.fp8:
        return
    if setup.costs is not None:
        raise InputError(
            "fp8 is read by the cost model, which is not used here. Remove it, or give a model in "
            "place of costs.",
            "fp8",
        )
    if setup.device.fp8_tflops is None:
        raise InputError(
            f"fp8 needs a device with FP8 matmuls, and {setup.device.name} has no fp8_tflops. Use "
            "h100, h200 or b200, add fp8_tflops to the device file, or remove fp8.",
            "fp8",
        )
    if setup.dtype != "bf16":
        raise InputError(
            f"fp8 needs dtype bf16 for all but the layers' matmuls, not {setup.dtype}.", "fp8"
        )
