"""One transformer layer, built from its spec, as the steps between its collectives."""

from collections.abc import Callable
from typing import cast

from torch import Tensor, nn

from pipeloom.executor.models.attention import attention_branch
from pipeloom.executor.models.blocks import Branch, Build, Norm, make_module, normalize
from pipeloom.executor.models.compiled_steps import Fusable, Operands
from pipeloom.executor.models.context import Context, State
from pipeloom.executor.models.mlp import mlp_branch
from pipeloom.executor.models.seeds import Mask, drop
from pipeloom.executor.models.steps import Segment, Step
from pipeloom.simulator.spec.models.experts import ExpertMlp


class Layer(nn.Module):
    """Its submodules have the names that its spec gives them."""

    def __init__(self, build: Build, index: int) -> None:
        super().__init__()
        self._build, self._index = build, index
        self._spec = build.model.layer_specs[index]
        for module in self._spec.modules(build.model.hidden):
            self.add_module(module.name, make_module(module, build))

    def segments(self, recomputes: bool, cached: bool = False) -> list[Segment]:
        """Without `recomputes`, the setup's `recompute` does not apply to this layer."""
        spec, recompute = self._spec, self._build.setup.recompute if recomputes else "none"
        parts = () if isinstance(recompute, str) else recompute
        attention = attention_branch(spec.attention, self, self._build, self._index)
        mlp = mlp_branch(spec.mlp, self, self._build, self._index)
        if cached and attention.cached:
            attention = attention._replace(from_latents=(), core=[*attention.cached])

        def redone(wanted: bool) -> nn.Module | None:
            return self if wanted else None

        def remade(norm: str) -> nn.Module | None:
            return self.get_submodule(norm) if "norms" in parts else None

        latents, core = [*attention.from_latents], attention.core
        if "attention" in parts:
            latents, core = [], latents + core
        between = self._residual_step("attention_residual", attention), self._norm_step("mlp_norm")
        mlp_part = "experts" if isinstance(spec.mlp, ExpertMlp) else "mlp"
        segments = [
            Segment([self._norm_step("attention_norm")]),
            Segment(attention.before + latents, norm=remade("attention_norm")),
            Segment(core, redone(recompute == "selective" or "attention" in parts)),
            Segment([*attention.after, *between]),
            Segment(
                mlp.before + mlp.core + mlp.after, redone(mlp_part in parts), remade("mlp_norm")
            ),
            Segment([self._residual_step("mlp_residual", mlp)]),
        ]
        if recompute in ("none", "full"):
            steps = [step for segment in segments for step in segment.steps]
            return [Segment(steps, redone(recompute == "full"))]
        return segments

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
            bias = None if branch.last is None else branch.last.bias
            return bias, branch.join, dropout and dropout.hidden_mask(shape, site, device)

        return Step(name, Fusable(_add_branch, operands))


def _norm(
    weight: Tensor, bias: Tensor | None, eps: float, fp32_residual: bool, hidden: Tensor
) -> State:
    residual = hidden.float() if fp32_residual else hidden
    return residual, normalize(weight, bias, eps, residual)


def _add_branch(
    bias: Tensor | None, join: Callable[..., Tensor] | None, mask: Mask | None, *state: Tensor
) -> State:
    branch = state[-1] if bias is None else state[-1] + bias
    return (state[0] + drop(branch if join is None else join(*state[1:-1], branch), mask),)
