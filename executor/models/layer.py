"""One transformer layer, GPT-style or Llama-style, as the steps between its collectives."""

from functools import partial

from torch import Tensor, nn
from torch.nn import functional

from pipeloom.executor.models.attention import attention_steps
from pipeloom.executor.models.blocks import Build, Norm, column_steps, hidden_norm, sum_steps
from pipeloom.executor.models.lean import swiglu
from pipeloom.executor.models.names import qkv_sections, up_sections
from pipeloom.executor.models.positions import rotate
from pipeloom.executor.models.steps import Context, Segment, State, Step
from pipeloom.executor.parallel.linear import ColumnParallelLinear, RowParallelLinear, row_product


class Layer(nn.Module):
    def __init__(self, build: Build, index: int) -> None:
        super().__init__()
        _, model, peers = self._build = build
        self._index = index
        qkv, hidden = qkv_sections(model), model.hidden
        self._heads = [width // model.head_dim // peers.size for width in qkv]
        self.attention_norm = hidden_norm(model)
        self.qkv_proj = ColumnParallelLinear(hidden, qkv, peers, bias=model.qkv_bias)
        if model.qk_norm:
            self.q_norm = Norm(model.head_dim, model.norm_eps, centres=False)
            self.k_norm = Norm(model.head_dim, model.norm_eps, centres=False)
        self.out_proj = RowParallelLinear(qkv[0], hidden, peers, bias=model.out_bias)
        self.mlp_norm = hidden_norm(model)
        self.up_proj = ColumnParallelLinear(hidden, up_sections(model), peers, bias=model.mlp_bias)
        self.down_proj = RowParallelLinear(model.ffn_hidden, hidden, peers, bias=model.mlp_bias)

    def segments(self) -> list[Segment]:
        setup, model, _ = self._build
        before = [
            Step("attention_norm", partial(self._norm, self.attention_norm)),
            *column_steps("qkv_proj", self.qkv_proj, self._split_heads),
            *([Step("qk_norm", self._qk_norm)] if model.qk_norm else []),
            *([Step("rotary", _rotary)] if model.gated_mlp else []),
        ]
        core = attention_steps(model, self._index, setup.flash_attention, self)
        after = [
            *self._closing_steps("out_proj", self.out_proj, "attention_residual"),
            Step("mlp_norm", partial(self._norm, self.mlp_norm)),
            *column_steps("up_proj", self.up_proj),
            Step("activation", _swiglu if model.gated_mlp else _gelu),
            *self._closing_steps("down_proj", self.down_proj, "mlp_residual"),
        ]
        if setup.recompute == "selective":
            return [Segment(before), Segment(core, recomputed=self), Segment(after)]
        return [Segment(before + core + after, self if setup.recompute == "full" else None)]

    def _closing_steps(self, name: str, row: RowParallelLinear, residual_name: str) -> list[Step]:
        site = f"{self._index}.{residual_name}"

        def project(context: Context, residual: Tensor, hidden: Tensor) -> State:
            return residual, row_product(row, hidden, bias=None)

        def add(context: Context, residual: Tensor, branch: Tensor) -> State:
            if row.bias is not None:
                branch = branch + row.bias
            if context.dropout:
                branch = context.dropout.on_hidden(branch, site)
            return (residual + branch,)

        return [Step(name, project), *sum_steps(row.peers), Step(residual_name, add)]

    def _norm(self, norm: Norm, context: Context, hidden: Tensor) -> State:
        residual = self._build.as_residual(hidden)
        return residual, norm(residual)

    def _split_heads(self, fused: Tensor) -> State:
        heads = fused.unflatten(-1, (-1, self._build.model.head_dim)).split(self._heads, 2)
        return tuple(part.transpose(1, 2) for part in heads)

    def _qk_norm(
        self, context: Context, residual: Tensor, query: Tensor, key: Tensor, value: Tensor
    ) -> State:
        return residual, self.q_norm(query), self.k_norm(key), value


def _rotary(context: Context, residual: Tensor, query: Tensor, key: Tensor, value: Tensor) -> State:
    assert context.rotation is not None
    # As a view, the values would keep the unrotated queries and keys alive until the backward.
    value = value.contiguous()
    return residual, rotate(query, *context.rotation), rotate(key, *context.rotation), value


def _gelu(context: Context, residual: Tensor, hidden: Tensor) -> State:
    return residual, functional.gelu(hidden, approximate="tanh")


def _swiglu(context: Context, residual: Tensor, fused: Tensor) -> State:
    return residual, swiglu(fused)
