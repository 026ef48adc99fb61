"""One stage of the built-in transformer: a run of layers, perhaps with the embedding or the head.

Its parameters have the names that they have in the whole model, whatever the layout.
"""

from collections.abc import Callable
from functools import cache as memoized
from functools import cached_property, partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from pipeloom.executor.base.trees import to_device
from pipeloom.executor.comm.collective_log import CollectiveLog
from pipeloom.executor.models.blocks import Build, Norm, column_steps, normalize, sum_steps
from pipeloom.executor.models.cache import Cache
from pipeloom.executor.models.compiled_steps import Fusable, Operands
from pipeloom.executor.models.context import Context, State
from pipeloom.executor.models.experts.balance import Balance
from pipeloom.executor.models.layer import Layer
from pipeloom.executor.models.pairs import PairedForward
from pipeloom.executor.models.positions import places, rotation, visible_in_samples, visible_keys
from pipeloom.executor.models.seeds import Dropout
from pipeloom.executor.models.steps import Segment, Step, announcing_start, run_all
from pipeloom.executor.models.tiled.tiles import Samples
from pipeloom.executor.parallel.tensor.vocab import VocabParallelEmbedding
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.schedules.jobs import Pair
from pipeloom.simulator.schedules.stages import Stage
from pipeloom.simulator.spec.models.layers import LatentAttention
from pipeloom.simulator.spec.recompute import recomputed_layers


class TransformerStage(nn.Module):
    """Made by `build_stage`. It computes in its parameters' dtype."""

    recomputes = True  # Tells the pipeline to leave recompute, dtype and compile to this module.

    def __init__(self, build: Build, stage: Stage, seed: int) -> None:
        super().__init__()
        self.build = build
        self.setup, self.model, self.peers, self.context_peers, self.experts = build
        self.stage = stage
        self.seed = seed
        # The run's count of sequences before this replica's next batch. It picks dropout's masks.
        self.first_sequence = 0
        # If set, a forward calls it with each module before it reads that module's weights.
        self.await_weights: Callable[[nn.Module], None] | None = None
        # If set, a forward calls it with the index and the input of each of `weight_blocks`.
        self.starts_block: Callable[[int, State], None] | None = None
        self.balance: Balance | None = None  # If set, it takes the routes of training passes.
        model, peers = self.model, self.peers
        if stage.has_embedding or (stage.has_head and model.tied_embeddings):
            self.embedding = VocabParallelEmbedding(model.vocab, model.hidden, peers)
        if stage.has_embedding and model.learned_positions:
            self.positions = VocabParallelEmbedding(model.context, model.hidden, None)
        specs = {model.layer_specs[index] for index in stage.layers}
        self._rotaries = {spec.attention.rotary for spec in specs}
        self._has_window = any(spec.window for spec in specs)
        self._layers = [Layer(build, index) for index in stage.layers]
        self.layers = nn.ModuleDict(dict(zip(map(str, stage.layers), self._layers)))
        if stage.has_head:
            self.final_norm = Norm(model.hidden, model.norm.eps, model.norm.kind == "layer_norm")
            if not model.tied_embeddings:
                self.lm_head = VocabParallelEmbedding(model.vocab, model.hidden, peers)

    @cached_property
    def segments(self) -> list[Segment]:
        return self._segments(cached=False)

    @cached_property
    def segments_with_cache(self) -> list[Segment]:
        return self._segments(cached=True)

    @property
    def collective_log(self) -> CollectiveLog:
        """The context-parallel peers write to it too."""
        return self.experts.log

    def weight_blocks(self) -> list[list[nn.Module]]:
        """The modules whose weights FSDP makes whole together, in the order of the forward."""
        blocks: list[list[nn.Module]] = [[layer] for layer in self._layers]
        if self.stage.has_embedding:
            learned = [self.positions] if self.model.learned_positions else []
            blocks.insert(0, [self.embedding, *learned])
        if self.stage.has_head:
            head = self.embedding if self.model.tied_embeddings else self.lm_head
            blocks.append([self.final_norm, head])
        return blocks

    def __getstate__(self) -> dict[str, Any]:
        """A copy makes its own steps, since these are bound to this stage's weights."""
        return {key: value for key, value in vars(self).items() if not key.startswith("segments")}

    @property
    def steps(self) -> list[Step]:
        """The forward's ops, as `stage_ops` lists them, but for the loss."""
        return [step for segment in self.segments for step in segment.steps]

    def forward(
        self,
        inputs: Tensor,
        micro_batch: int = 0,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
        cache: Cache | None = None,
        last_only: bool = False,
        packed: bool = False,
    ) -> Tensor:
        """Map [batch, tokens] ids or hidden states to hidden states, or to this peer's logits.

        `mask` is 0 at padding, and covers the new tokens or all so far. `positions` default to
        counting the tokens that are not padding. With `last_only`, the head sees one token a row.
        With `packed`, a token attends only to its own sample: see `PackedTokens`.

        Under `cp`, ids and positions are whole, and the rest has this peer's tokens.
        """
        context = self.make_context(inputs, micro_batch, positions, mask, cache, packed)
        segments = self.segments if cache is None else self.segments_with_cache
        if last_only and self.stage.has_head:
            segments = [*segments[:-1], Segment([Step("last_token", _last_token)]), segments[-1]]
        return self.output(context, run_all(segments, context, (inputs,)))

    def pair_with(
        self,
        pair: Pair,
        fetch: Callable[[], Tensor],
        then: Callable[[Tensor], Any] | None = None,
        positions: Tensor | None = None,
    ) -> PairedForward:
        """Return the forward of a pair. `fetch` gives its input; `then` is the loss, if any.

        `positions` are those of packed sequences.
        """
        return PairedForward(self, pair, fetch, then, positions)

    def make_cache(self, batch: int, max_length: int) -> Cache:
        heads = {}
        for index in self.stage.layers:
            attention = self.model.layer_specs[index].attention
            heads[index] = [(attention.kv_heads // self.peers.size, attention.head_dim)] * 2
            if isinstance(attention, LatentAttention):
                heads[index] = [(1, attention.cached_values(self.peers.size))]
        return Cache(batch, max_length, heads, like=next(self.parameters()).detach())

    def whole_logits(self, logits: Tensor) -> Tensor:
        """Gather [..., vocab / tp] into fp32 [..., vocab] on every peer, outside autograd."""
        return self.peers.gather_features(logits)[..., : self.model.vocab].float()

    def make_context(
        self,
        inputs: Tensor,
        micro_batch: int = 0,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
        cache: Cache | None = None,
        packed: bool = False,
    ) -> Context:
        """Return what the steps need to know about one pass over `inputs`."""
        model, context_peers = self.model, self.context_peers
        batch, tokens = self._batch_and_tokens(inputs)
        keys = tokens + (cache.length if cache else 0)
        _check_shape("positions", positions, [(batch, tokens), (1, tokens)])
        _check_shape("mask", mask, [(batch, tokens), (batch, keys)])
        if (packed or context_peers.size > 1) and (mask is not None or cache is not None):
            raise InputError("neither packed sequences nor cp go with a mask or a cache.")
        mask = None if mask is None else mask.bool()
        if cache is not None:
            if torch.is_grad_enabled():
                raise InputError("a key/value cache works only under torch.no_grad().")
            mask = cache.add_tokens(batch, tokens, mask)
        place = places(mask, keys, inputs.device)
        samples = self._samples(batch, tokens, positions if packed else None)
        visible: Callable[[int | None], Tensor | None] = partial(visible_keys, place, tokens, mask)
        if positions is None:
            positions = place[:, -tokens:]
        elif packed:
            positions = to_device(positions, inputs.device)
            visible = partial(visible_in_samples, positions)
        positions = context_peers.own_tokens(positions)
        dtype = next(self.parameters()).dtype
        first = self.first_sequence + micro_batch * self.setup.micro_batch_size
        drops = self.training and model.dropout
        balance = self.balance if self.training and torch.is_grad_enabled() else None
        unpadded = balance.unpadded(micro_batch, inputs.device) if balance else None
        return Context(
            self.peers,
            batch,
            context_peers.share(tokens),
            keys,
            positions,
            {each: rotation(each, positions, dtype) for each in self._rotaries if each},
            memoized(visible),
            samples,
            cache,
            Dropout(model.dropout, self.seed, first, self.peers, context_peers) if drops else None,
            self.setup.compile,
            self.await_weights,
            starts_block=self.starts_block,
            balance=balance,
            unpadded=None if unpadded is None else context_peers.own_tokens(unpadded),
        )

    def output(self, context: Context, state: State) -> Tensor:
        """Return what the stage hands on, given its last step's result."""
        context.wait()
        context.await_weights = context.starts_block = None  # Recomputation finds weights in place.
        widens = self.setup.fp32_residual and not self.stage.has_head
        return state[0].float() if widens else state[0]

    def _batch_and_tokens(self, inputs: Tensor) -> tuple[int, int]:
        expected = "batch, tokens" if self.stage.has_embedding else "batch, tokens, hidden"
        if inputs.ndim != (2 if self.stage.has_embedding else 3) or inputs.numel() == 0:
            raise InputError(f"this stage takes [{expected}], not shape {list(inputs.shape)}.")
        batch, tokens = inputs.shape[:2]
        if self.stage.has_embedding:
            tokens = self.peers.shard_length(self.context_peers.share(tokens))
        return batch, self.peers.whole_length(tokens) * self.context_peers.size

    def _samples(self, batch: int, tokens: int, positions: Tensor | None) -> Samples | None:
        """Under `cp`, sequences are too long for a window's mask."""
        by_tiles = self.setup.cp_exchange == "ring" or self._has_window
        if self._layers and (positions is not None or (self.context_peers.size > 1 and by_tiles)):
            return Samples(batch, tokens, positions)
        return None

    def _segments(self, cached: bool) -> list[Segment]:
        recomputed = recomputed_layers(self.setup.recompute_layers, self.stage)
        of_layers = (
            layer.segments(number < recomputed, cached) for number, layer in enumerate(self._layers)
        )
        blocks = [*filter(None, [self._embedding_segments(), *of_layers, self._head_segments()])]
        if self.starts_block is not None:
            blocks = [*map(announcing_start, count(), blocks)]
        return [segment for block in blocks for segment in block]

    def _embedding_segments(self) -> list[Segment]:
        if not self.stage.has_embedding:
            return []
        steps = [Step("embedding", self._embed), *sum_steps(self.peers)]
        if self.model.learned_positions:
            steps.append(Step("positions", self._add_positions))
        return [Segment(steps)]

    def _head_segments(self) -> list[Segment]:
        if not self.stage.has_head:
            return []
        head = self.embedding if self.model.tied_embeddings else self.lm_head

        def operands(context: Context) -> Operands:
            context.needs(self.final_norm, head)
            return self.final_norm.operands

        norm = Step("final_norm", Fusable(_final_norm, operands))
        return [Segment([norm, *column_steps("lm_head", head)])]

    def _embed(self, context: Context, tokens: Tensor) -> State:
        context.needs(self.embedding)
        return (self.embedding.look_up(self.context_peers.own_tokens(tokens)),)

    def _add_positions(self, context: Context, hidden: Tensor) -> State:
        context.needs(self.positions)
        positions = self.peers.own_tokens(context.positions.unsqueeze(-1)).squeeze(-1)
        hidden = hidden + self.positions.look_up(positions, "position")
        return (context.dropout.on_hidden(hidden, "embedding") if context.dropout else hidden,)


def _final_norm(weight: Tensor, bias: Tensor | None, eps: float, hidden: Tensor) -> State:
    return (normalize(weight, bias, eps, hidden),)


def _last_token(context: Context, hidden: Tensor) -> State:
    return (hidden[:, -1:],)


def _check_shape(name: str, given: Tensor | None, allowed: list[tuple[int, int]]) -> None:
    if given is not None and given.shape not in allowed:
        shapes = " or ".join(str(list(shape)) for shape in dict.fromkeys(allowed))
        raise InputError(f"{name} should have shape {shapes}, not {list(given.shape)}.")
