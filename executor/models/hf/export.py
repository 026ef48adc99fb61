"""Writes a trained `transformers` model in its family's own format, and its adapter."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from pipeloom.executor.models.hf.weights import FirstValues
from pipeloom.executor.models.model_folder import ADAPTER_FOLDER
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.storage import writing

if TYPE_CHECKING:
    from pipeloom.executor.models.hf.lora import Adapters


def stored_tensors(
    first: FirstValues, value_of: Callable[[str], Tensor] | None = None
) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors under their stored names, a layer at a time. By default, on meta."""
    for block in first.blocks.values():
        values = {
            name: value_of(name).cpu().reshape(empty.shape) if value_of else empty.detach()
            for name, empty in block.items()
        }
        yield from revert_weight_conversion(first.model, values).items()


def write_adapter(adapters: "Adapters", trained: Callable[[str], Tensor], draft: Path) -> None:
    """In a folder of its own: `transformers` would apply one beside the merged weights again."""
    folder = draft / ADAPTER_FOLDER
    tensors = {
        f"base_model.model.{path}.{matrix}.weight": trained(f"{path}.{matrix}.default.weight").cpu()
        for path in adapters.layers
        for matrix in ("lora_A", "lora_B")
    }
    config = adapters.config()
    config.inference_mode = True
    with writing(draft.parent / ADAPTER_FOLDER):
        config.save_pretrained(str(folder))
        try:
            save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
        except SafetensorError as error:
            target = draft.parent / ADAPTER_FOLDER
            raise InputError(f"{target}: cannot be written: {error}.") from None
