"""Tensors that are hard to send: of every type, and with every oddity of memory."""

import torch

_TYPES = (
    "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64 "
    "complex64 complex128 float8_e4m3fn float8_e5m2"
)
DTYPES = [getattr(torch, name) for name in _TYPES.split()]


def tensors_of_every_type(seed=0, device="cpu"):
    draw = torch.Generator().manual_seed(seed)
    values = torch.randint(100, (3, 5), generator=draw)
    wave = torch.randn(3, 5, dtype=torch.complex64, generator=draw).to(device)
    wholes = [values.to(dtype).to(device) for dtype in DTYPES]
    # Each with memory of its own: whole, transposed, a scalar, one of a column, and empty.
    forms = (lambda x: x, torch.t, lambda x: x[1, 2], lambda x: x[:1, 3], lambda x: x[:0])
    odd = [form(whole.clone()) for whole in wholes for form in forms]
    return [*odd, wave.clone().conj(), wave.clone()[0, 0].conj().imag]


def assert_same_values(found, expected):
    def plain(tensors):
        return [(x.dtype, x.shape, x.resolve_conj().resolve_neg().tolist()) for x in tensors]

    assert plain(found) == plain(expected)
