"""A mixture of experts, which takes the place of a layer's MLP."""

from dataclasses import dataclass

from pipeloom.simulator.spec.models.layers import DenseMlp, Sublayer
from pipeloom.simulator.spec.models.modules import EXPERT_PARALLEL, Module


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
        ]
