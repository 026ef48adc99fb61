"""The steps of the routed experts: route, dispatch, grouped matmuls, combine.

They work on the last tensors of the state, and pass along any before those.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from pipeloom.executor.models.blocks import Build, sum_steps
from pipeloom.executor.models.compiled_steps import Fusable
from pipeloom.executor.models.context import Context, State
from pipeloom.executor.models.experts import tensor_peers
from pipeloom.executor.models.experts.route import Route
from pipeloom.executor.models.experts.router import choose, gates_of, probabilities, scores_of
from pipeloom.executor.models.steps import Step
from pipeloom.executor.parallel.exchange import start_exchange
from pipeloom.executor.parallel.expert.dispatch import Dispatch
from pipeloom.executor.parallel.expert.permutation import put_rows, take_rows
from pipeloom.executor.parallel.tensor.peers import InFlight
from pipeloom.simulator.spec.models.experts import ExpertMlp

_Start = Callable[[Dispatch, Tensor], InFlight]


@dataclass(frozen=True)
class RoutedExperts:
    """`layer`, number `index` of the model, has the spec's modules as attributes."""

    spec: ExpertMlp
    layer: Any
    build: Build
    index: int

    def steps(self, activation: Fusable) -> list[Step]:
        """From the normed input to the experts' output.

        Before that output stand the shared expert's gate and its input, where there are such.
        """
        experts = self.build.experts
        there, back = [], []
        if experts.ep > 1:
            there.append(self._exchange("all_to_all", Dispatch.send, Dispatch.send_back))
            back.append(self._exchange("all_to_all", Dispatch.send_back, Dispatch.send))
        if experts.exchanges and experts.tp > 1:
            there.append(self._exchange("all_gather", Dispatch.gather, Dispatch.scatter))
            back.append(self._exchange("reduce_scatter", Dispatch.scatter, Dispatch.gather))
        if experts.exchanges and self.spec.experts > experts.ep:
            there.append(Step("expert_sort", self._sort))
            back.append(Step("expert_unsort", self._unsort))
        return [
            Step("router", self._logits),
            Step("route", self._route),
            Step("permute", self._permute),
            *there,
            self._product("expert_up_proj"),
            Step("expert_activation", activation),
            self._product("expert_down_proj"),
            *reversed(back),
            Step("unpermute", self._unpermute),
            *self._whole_output(),
        ]

    @property
    def _holds_whole_sequence(self) -> bool:
        peers = self.build.peers
        return peers.size > 1 and not peers.sequence_parallel

    def _logits(self, context: Context, *state: Tensor) -> State:
        *before, normed = state
        if self.spec.shared_gate:
            before.append(self.layer.shared_gate(normed))
        if self.spec.shared:
            before.append(normed)
        if self._holds_whole_sequence:
            replicated = self.build.experts.replicated
            enter = tensor_peers.with_summed_grad if replicated else tensor_peers.own_run
            normed = enter(normed, context.peers)
        return *before, normed, self.layer.router(normed)

    def _route(self, context: Context, *state: Tensor) -> State:
        spec, index, balance = self.spec, self.index, context.balance
        scores = scores_of(state[-1], spec.router)
        unpadded = self._unpadded(context)
        if is_new := index not in context.routes:
            choices = choose(scores, self.layer.router.choice_bias, spec)
            context.routes[index] = Route(
                choices,
                spec.experts,
                self.build.experts,
                balance.add_imbalance if balance else None,
                unpadded,
            )
        route = context.routes[index]
        gates = gates_of(scores, route.choices, spec.router)
        if balance is not None:
            each = probabilities(scores, spec.router)
            summed = (each if unpadded is None else each * unpadded.unsqueeze(-1)).sum(1)
            if is_new:
                balance.add(index, route, summed)
            gates = balance.attach(gates, route, summed)
        return *state[:-1], gates

    def _unpadded(self, context: Context) -> Tensor | None:
        """Return the mask of the tokens that this peer routes."""
        if context.unpadded is None or self.build.experts.replicated:
            return context.unpadded
        return tensor_peers.run_of(context.unpadded, context.peers)

    def _permute(self, context: Context, *state: Tensor) -> State:
        *before, tokens, gates = state
        return *before, gates, context.routes[self.index].permutation.permute(tokens.flatten(0, 1))

    def _exchange(self, name: str, there: _Start, back: _Start) -> Step:
        def start(context: Context, *state: Tensor) -> State:
            dispatch = context.routes[self.index].dispatch
            starts = partial(there, dispatch), partial(back, dispatch)
            context.in_flight = start_exchange(state[-1], *starts, context.peers)
            return *state[:-1], context.in_flight.result

        return Step(name, start)

    def _sort(self, context: Context, *state: Tensor) -> State:
        return *state[:-1], take_rows(state[-1], context.routes[self.index].dispatch.order)

    def _unsort(self, context: Context, *state: Tensor) -> State:
        dispatch = context.routes[self.index].dispatch
        return *state[:-1], put_rows(state[-1], dispatch.order, dispatch.arrived)

    def _product(self, name: str) -> Step:
        def project(context: Context, *state: Tensor) -> State:
            groups = context.routes[self.index].groups
            return *state[:-1], getattr(self.layer, name)(state[-1], groups)

        return Step(name, project)

    def _unpermute(self, context: Context, *state: Tensor) -> State:
        *before, gates, rows = state
        tokens = context.routes[self.index].permutation.unpermute(rows, gates.flatten(0, 1))
        return *before, tokens.unflatten(0, gates.shape[:2])

    def _whole_output(self) -> list[Step]:
        def gather(context: Context, *state: Tensor) -> State:
            context.in_flight = tensor_peers.start_gather(state[-1], context.tokens, context.peers)
            return *state[:-1], context.in_flight.result

        if not self._holds_whole_sequence:
            return []
        if self.build.experts.replicated:
            return sum_steps(self.build.peers)
        return [Step("all_gather", gather)]
