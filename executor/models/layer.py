"""One transformer layer, built from its spec, as the steps between its collectives."""

from typing import cast

from torch import Tensor, nn

from pipeloom.executor.models.attention import attention_branch
from pipeloom.executor.models.blocks import Branch, Build, Norm, make_module, normalize
from pipeloom.executor.models.compiled_steps import Fusable, Operands
from pipeloom.executor.models.context import Context, State
from pipeloom.executor.models.mlp import mlp_branch
from pipeloom.executor.models.seeds import Mask, drop
from pipeloom.executor.models.steps import Segment, Step


class Layer(nn.Module):
    """Its submodules have the names that its spec gives them."""

    def __init__(self, build: Build, index: int) -> None:
        super().__init__()
        self._build, self._index = build, index
        self._spec = build.model.layer_specs[index]
        for module in self._spec.modules(build.model.hidden):
            self.add_module(module.name, make_module(module, build.peers))

    def segments(self) -> list[Segment]:
        spec, recompute = self._spec, self._build.setup.recompute
        attention = attention_branch(spec.attention, self, self._build, self._index)
        mlp = mlp_branch(spec.mlp, self)
        before = [self._norm_step("attention_norm"), *attention.before]
        after = [
            *attention.after,
            self._residual_step("attention_residual", attention),
            self._norm_step("mlp_norm"),
            *mlp.before,
            *mlp.core,
            *mlp.after,
            self._residual_step("mlp_residual", mlp),
        ]
        if recompute == "selective":
            return [Segment(before), Segment(attention.core, recomputed=self), Segment(after)]
        return [Segment(before + attention.core + after, self if recompute == "full" else None)]

    def _norm_step(self, name: str) -> Step:
        norm = cast(Norm, self.get_submodule(name))

        def operands(context: Context) -> Operands:
            if name == "attention_norm":
                context.needs(self)
            return *norm.operands, self._build.setup.fp32_residual

        return Step(name, Fusable(_norm, operands))

    def _residual_step(self, name: str, branch: Branch) -> Step:
        site = f"{self._index}.{name}"

        def operands(context: Context) -> Operands:
            shape = (context.batch, context.tokens, self._build.model.hidden)
            dropout, device = context.dropout, context.positions.device
            return branch.last.bias, dropout and dropout.hidden_mask(shape, site, device)

        return Step(name, Fusable(_add_branch, operands))


def _norm(
    weight: Tensor, bias: Tensor | None, eps: float, fp32_residual: bool, hidden: Tensor
) -> State:
    residual = hidden.float() if fp32_residual else hidden
    return residual, normalize(weight, bias, eps, residual)


def _add_branch(bias: Tensor | None, mask: Mask | None, residual: Tensor, branch: Tensor) -> State:
    return (residual + drop(branch if bias is None else branch + bias, mask),)
