"""One transformer layer, GPT-style or Llama-style, as the steps between its collectives."""

from torch import Tensor, nn
from torch.nn import functional

from pipeloom.executor.models.attention import attention_steps
from pipeloom.executor.models.blocks import (
    Build,
    Norm,
    column_steps,
    hidden_norm,
    normalize,
    sum_steps,
)
from pipeloom.executor.models.compiled_steps import Fusable, Operands
from pipeloom.executor.models.context import Context, State
from pipeloom.executor.models.fused_ops import swiglu
from pipeloom.executor.models.names import qkv_sections, up_sections
from pipeloom.executor.models.positions import rotate
from pipeloom.executor.models.seeds import Mask, drop
from pipeloom.executor.models.steps import Segment, Step
from pipeloom.executor.parallel.tensor.linear import (
    ColumnParallelLinear,
    RowParallelLinear,
    row_product,
)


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
            self._norm_step("attention_norm", self.attention_norm),
            *column_steps("qkv_proj", self.qkv_proj, self._split_heads),
        ]
        if model.qk_norm:
            before.append(Step("qk_norm", Fusable(_qk_norm, self._qk_norm_operands)))
        if model.gated_mlp:
            before.append(Step("rotary", Fusable(_rotary, lambda context: (context.rotation,))))
        core = attention_steps(model, self._index, setup.flash_attention, self)
        after = [
            *self._closing_steps("out_proj", self.out_proj, "attention_residual"),
            self._norm_step("mlp_norm", self.mlp_norm),
            *column_steps("up_proj", self.up_proj),
            Step("activation", Fusable(_swiglu if model.gated_mlp else _gelu)),
            *self._closing_steps("down_proj", self.down_proj, "mlp_residual"),
        ]
        if setup.recompute == "selective":
            return [Segment(before), Segment(core, recomputed=self), Segment(after)]
        return [Segment(before + core + after, self if setup.recompute == "full" else None)]

    def _closing_steps(self, name: str, row: RowParallelLinear, residual_name: str) -> list[Step]:
        site = f"{self._index}.{residual_name}"

        def project(context: Context, residual: Tensor, hidden: Tensor) -> State:
            return residual, row_product(row, hidden, bias=None)

        def operands(context: Context) -> Operands:
            shape = (context.batch, context.tokens, self._build.model.hidden)
            dropout, device = context.dropout, context.positions.device
            return row.bias, dropout and dropout.hidden_mask(shape, site, device)

        add = Step(residual_name, Fusable(_add_branch, operands))
        return [Step(name, project), *sum_steps(row.peers), add]

    def _norm_step(self, name: str, norm: Norm) -> Step:
        def operands(context: Context) -> Operands:
            if norm is self.attention_norm:
                context.needs(self)
            return *norm.operands, self._build.setup.fp32_residual

        return Step(name, Fusable(_norm, operands))

    def _qk_norm_operands(self, _: Context) -> Operands:
        return self.q_norm.weight, self.k_norm.weight, self.q_norm.eps

    def _split_heads(self, fused: Tensor) -> State:
        heads = fused.unflatten(-1, (-1, self._build.model.head_dim)).split(self._heads, 2)
        return tuple(part.transpose(1, 2) for part in heads)


def _norm(
    weight: Tensor, bias: Tensor | None, eps: float, fp32_residual: bool, hidden: Tensor
) -> State:
    residual = hidden.float() if fp32_residual else hidden
    return residual, normalize(weight, bias, eps, residual)


def _qk_norm(q_gain: Tensor, k_gain: Tensor, eps: float, *state: Tensor) -> State:
    residual, query, key, value = state
    return residual, normalize(q_gain, None, eps, query), normalize(k_gain, None, eps, key), value


def _rotary(
    rotation: tuple[Tensor, Tensor], residual: Tensor, query: Tensor, key: Tensor, value: Tensor
) -> State:
    # As a view, the values would keep the unrotated queries and keys alive until the backward.
    return residual, rotate(query, *rotation), rotate(key, *rotation), value.contiguous()


def _add_branch(bias: Tensor | None, mask: Mask | None, residual: Tensor, branch: Tensor) -> State:
    return (residual + drop(branch if bias is None else branch + bias, mask),)


def _gelu(residual: Tensor, hidden: Tensor) -> State:
    return residual, functional.gelu(hidden, approximate="tanh")


def _swiglu(residual: Tensor, fused: Tensor) -> State:
    return residual, swiglu(fused)
