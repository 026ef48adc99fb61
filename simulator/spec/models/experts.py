"""A mixture of experts, which takes the place of a layer's MLP."""

from dataclasses import dataclass
from typing import Literal

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.spec.models.layers import DenseMlp, Sublayer
from pipeloom.simulator.spec.models.modules import EXPERT_PARALLEL, Module

RouterScores = Literal["softmax", "sigmoid"]


@dataclass(frozen=True)
class RouterSpec:
    """How a router's logits choose a token's experts and weigh their outputs. It is not priced."""

    scores: RouterScores = "softmax"  # Sigmoid scores choose with a bias, as in DeepSeek-V3.
    normalized: bool = True  # Whether the chosen scores are made to sum to 1.
    scale: float = 1.0
    groups: int = 1  # Equal runs of experts, of which a token may use only its best few.
    groups_per_token: int = 1


@dataclass(frozen=True)
class ExpertMlp(Sublayer):
    """A router sends each token to `experts_per_token` MLPs, and every token to the shared one."""

    TP_SHARDED = ("shared_ffn_hidden",)  # The routed experts are sharded by `expert_tp`.

    experts: int
    experts_per_token: int
    ffn_hidden: int  # Of one routed expert.
    shared_ffn_hidden: int  # Of all shared experts together, which run as one MLP. 0 for none.
    gated: bool
    bias: bool
    router: RouterSpec = RouterSpec()
    shared_gate: bool = False  # A learned sigmoid weighs the shared MLP's output, as in Qwen2-MoE.

    @property
    def expert(self) -> DenseMlp:
        return DenseMlp(self.ffn_hidden, self.gated, self.bias)

    @property
    def shared(self) -> DenseMlp | None:
        width = self.shared_ffn_hidden
        return DenseMlp(width, self.gated, self.bias) if width else None

    def modules(self, hidden: int) -> list[Module]:
        shared = self.shared.modules(hidden) if self.shared else []
        return [
            Module("router", "replicated", (self.experts,), hidden),
            *(
                module._replace(
                    name=f"expert_{module.name}",
                    sharding=EXPERT_PARALLEL,
                    copies=self.experts,
                    active_copies=self.experts_per_token,
                )
                for module in self.expert.modules(hidden)
            ),
            *shared,
            *([Module("shared_gate", "replicated", (1,), hidden)] if self.shared_gate else []),
        ]

    def check_routing(self) -> None:
        groups, chosen = self.router.groups, self.router.groups_per_token
        if self.experts % groups:
            raise InputError(
                f"model: router_groups {groups} does not divide the {self.experts} experts.",
                "model",
            )
        if chosen > groups or chosen * self.experts // groups < self.experts_per_token:
            raise InputError(
                f"model: a token cannot find {self.experts_per_token} of the {self.experts} "
                f"experts in router_groups_per_token {chosen} of the {groups} router_groups.",
                "model",
            )
