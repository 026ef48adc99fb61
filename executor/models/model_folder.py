"""Writes a Hugging Face model folder, with one tensor in memory at a time."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from pipeloom.executor.models.pretrained import PretrainedFiles
from pipeloom.executor.models.tokenizer import TOKENIZER_FILE
from pipeloom.executor.models.weights import INDEX_FILE, WEIGHTS_FILE
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.storage import format_json, write_json, writing
from pipeloom.simulator.base.text import StrPath

Shapes = Mapping[str, Sequence[int]]

FILE_BYTES = 5 * 10**9
ADAPTER_FOLDER = "adapter"
_COPIED = (
    TOKENIZER_FILE,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
)
_DRAFT = ".export-"
_TYPE_CODES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}


def write_model(
    folder: StrPath,
    config: Mapping[str, Any],
    source: PretrainedFiles | None,
    shapes: Shapes,
    tensors: Iterable[tuple[str, Tensor]],
    dtype: torch.dtype = torch.float32,
    extras: Callable[[Path], None] | None = None,
) -> None:
    """Write the model, with the tokenizer of `source`. A failure leaves an earlier one whole.

    `tensors` come in the order of `shapes`. `extras` may add files and folders to the draft.
    """
    target = Path(folder).expanduser()
    with writing(target):
        target.mkdir(parents=True, exist_ok=True)
        for stale in target.glob(f"{_DRAFT}*"):  # A killed run leaves one.
            shutil.rmtree(stale, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=_DRAFT, dir=target) as temporary:
            draft = Path(temporary)
            for name in _COPIED:
                if source and (path := source.find_optional(name)):
                    with writing(target / name):
                        shutil.copyfile(path, draft / name)
            _write_weights(draft, shapes, iter(tensors), dtype)
            stated = {key: value for key, value in config.items() if key != "torch_dtype"}
            stated["dtype"] = str(dtype).removeprefix("torch.")
            with writing(target / "config.json"):
                (draft / "config.json").write_text(format_json(stated))
            if extras:
                extras(draft)
            _replace_files(draft, target)


def _write_weights(
    draft: Path, shapes: Shapes, tensors: Iterator[tuple[str, Tensor]], dtype: torch.dtype
) -> None:
    files = list(_by_file(shapes, dtype))
    names = [f"model-{n:05}-of-{len(files):05}.safetensors" for n in range(1, len(files) + 1)]
    for name, own in zip(names if len(files) > 1 else [WEIGHTS_FILE], files):
        with writing(draft.parent / name), (draft / name).open("wb") as stream:
            _write_file(stream, own, tensors, dtype)
    if len(files) > 1:
        index = {
            "metadata": {"total_size": sum(map(prod, shapes.values())) * dtype.itemsize},
            "weight_map": {key: name for name, own in zip(names, files) for key in own},
        }
        write_json(draft / INDEX_FILE, index)


def _by_file(shapes: Shapes, dtype: torch.dtype) -> Iterator[Shapes]:
    filling: dict[str, Sequence[int]] = {}
    size = 0
    for key, shape in shapes.items():
        own = prod(shape) * dtype.itemsize
        if filling and size + own > FILE_BYTES:
            yield filling
            filling, size = {}, 0
        filling[key] = shape
        size += own
    yield filling


def _write_file(
    stream: BinaryIO, shapes: Shapes, tensors: Iterator[tuple[str, Tensor]], dtype: torch.dtype
) -> None:
    """Write the safetensors format. Its library needs all of a file's tensors in memory at once."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for key, shape in shapes.items():
        start, end = end, end + prod(shape) * dtype.itemsize
        header[key] = {"dtype": _TYPE_CODES[dtype], "shape": [*shape], "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)  # Aligns the tensors.
    stream.write(len(text).to_bytes(8, "little") + text)
    for key, shape in shapes.items():
        given, tensor = next(tensors)
        assert (given, tensor.shape) == (key, tuple(shape)), (given, tensor.shape, key, shape)
        stream.write(_rounded(key, tensor, dtype).view(-1).view(torch.uint8).numpy().data)


def _rounded(key: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    values = tensor.detach().cpu()
    rounded = values.to(dtype).contiguous()
    if dtype == torch.float16 and (rounded.isinf() & values.isfinite()).any():
        raise InputError(
            f"--export-dtype fp16: {key} has values beyond its range. Use bf16 or fp32.",
            "export_dtype",
        )
    return rounded


def _replace_files(draft: Path, target: Path) -> None:
    """An earlier model's weights or tokenizer must not be taken for this one's."""
    for path in filter(Path.is_file, draft.rglob("*")):
        # A network file system may report a full disk only now.
        with writing(target / path.relative_to(draft)), path.open("r+b") as file:
            os.fsync(file.fileno())
    for pattern in ("config.json", WEIGHTS_FILE, INDEX_FILE, "model-*.safetensors", *_COPIED):
        for stale in target.glob(pattern):
            stale.unlink()
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        (target / ADAPTER_FOLDER / name).unlink(missing_ok=True)
    for path in sorted(draft.iterdir(), key=lambda path: path.name == "config.json"):  # It is last.
        if path.is_dir():
            shutil.rmtree(target / path.name, ignore_errors=True)
        path.replace(target / path.name)
