"""`InferencePipeline` runs forward steps and generation on this rank's stages."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from pipeloom.executor.comm.agreement import check_same_plan
from pipeloom.executor.comm.collectives import gather_objects, largest_of_all
from pipeloom.executor.comm.faults import Activity
from pipeloom.executor.comm.groups import Groups
from pipeloom.executor.comm.mesh import DEFAULT_TIMEOUT_S, rank_grid, world_has_nccl
from pipeloom.executor.inference.decoding import DecodeOptions, decode
from pipeloom.executor.inference.forward import (
    KeyValueCache,
    check_step,
    forward_step,
    micro_batch_slices,
)
from pipeloom.executor.inference.prompts import check_prompts, encode_prompts
from pipeloom.executor.inference.sampling import Sampling
from pipeloom.executor.inference.scheduler import PassScheduler
from pipeloom.executor.inference.stages import build_stages, find_run_checkpoint
from pipeloom.executor.launch.local_device import local_device
from pipeloom.executor.models import Tokenizer, find_tokenizer
from pipeloom.executor.models.pretrained import runnable_model
from pipeloom.executor.parallel.expert.peers import joins_replicas
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.text import StrPath
from pipeloom.simulator.inference.stages import plan_inference, resolve_inference
from pipeloom.simulator.plan.plan import Plan
from pipeloom.simulator.planning.planner import make_plan
from pipeloom.simulator.spec.scenario import Scenario


class Generation(NamedTuple):
    """The new tokens of each prompt. An end token is in `token_ids`, but not in `texts`."""

    texts: list[str]
    token_ids: list[list[int]]
    elapsed_ms: float


class InferencePipeline:
    """All ranks construct it together, after `init_process_group`. One process needs no group.

    Args:
        plan: A training plan, or a scenario of either mode. It needs a `model`.
        micro_batch_size: In place of the plan's.
        checkpoint: The `--out` of a run, whose latest weights replace the model's own.
        mesh: Has axes named pp, dp and tp. By default tp peers are neighbours, and pp is outermost.
        device: Where the stages go. By default the current GPU under NCCL, else the CPU.
        seed: For a model that has no weights of its own.
        strict: Make every transfer block, and verify its identity.
        timeout_s: How long to wait for another rank.
    """

    def __init__(
        self,
        plan: Plan | Scenario,
        *,
        micro_batch_size: int | None = None,
        checkpoint: StrPath | None = None,
        mesh: DeviceMesh | None = None,
        device: torch.device | str | None = None,
        seed: int = 0,
        strict: bool = False,
        timeout_s: float = DEFAULT_TIMEOUT_S,
    ) -> None:
        self._single_process = not dist.is_initialized()
        default = "cuda" if not self._single_process and world_has_nccl() else "cpu"
        self.device = torch.empty(0, device=device or default).device  # With the GPU's index.
        self._plan = plan = _as_plan(plan, self.device)
        self._model = runnable_model(plan.setup)
        size = plan.setup.micro_batch_size if micro_batch_size is None else micro_batch_size
        self._size = _count("micro_batch_size", size)
        saved = None if checkpoint is None else find_run_checkpoint(checkpoint)
        self._check_ranks_agree(
            {"size": size, "seed": seed, "checkpoint": saved and saved.path.name}
        )
        groups = None
        if not self._single_process:
            groups = Groups(plan.setup.mesh, self.device, timeout_s, rank_grid(plan.setup, mesh))
        self._groups = groups
        rank = groups.pp.position if groups else 0
        own = build_stages(plan, rank, groups, self.device, seed, saved)
        self._scheduler = PassScheduler(plan, own, groups, strict)

    def make_cache(self, batch_size: int, max_length: int) -> KeyValueCache:
        """Allocate this rank's keys and values for `max_length` tokens a sequence, with padding."""
        slices = self._micro_batch_slices(_count("batch_size", batch_size))
        return KeyValueCache(self._scheduler, slices, _count("max_length", max_length))

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
        *,
        cache: KeyValueCache | None = None,
    ) -> Tensor | None:
        """Return fp32 logits, [batch, tokens, vocab], on the last stage's ranks, and else None.

        Every rank passes its replica's batch. `mask` is 0 at padding, and covers these tokens or
        all so far. `positions` default to counting the tokens that are not padding. With a `cache`,
        the tokens follow those of its earlier calls.
        """
        check_step(self._scheduler, self._model, tokens, positions, mask, cache)
        slices = self._micro_batch_slices(len(tokens))
        if joins_replicas(self._plan.setup):
            most, minus_fewest = self._largest_of_replicas(len(slices), -len(slices))
            if most != -minus_fewest:
                raise InputError(
                    "the replicas share their experts, so each needs as many micro-batches, but "
                    f"they have {-minus_fewest} to {most}. Give them batches of one size."
                )
        return forward_step(self._scheduler, slices, tokens, positions, mask, cache)

    def generate(
        self,
        prompts: Sequence[str | Sequence[int]],
        max_new_tokens: int,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        end_tokens: Collection[int] | None = None,
        on_token: Callable[[int, int], None] | None = None,
    ) -> Generation:
        """Continue each prompt: greedily, unless `temperature`, `top_k` or `top_p` is given.

        Every rank passes all prompts, which are split among the replicas, and gets all results.
        `end_tokens` default to the model's. `on_token(prompt's index, token)` is called as each
        token is chosen, on one rank of the last stage.
        """
        sampling = Sampling.parse(
            {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        )
        tokenizer = self._tokenizer
        encoded = encode_prompts(prompts, tokenizer.encode)
        check_prompts(encoded, _count("max_new_tokens", max_new_tokens), self._model)
        ends = set(tokenizer.end_tokens if end_tokens is None else end_tokens)
        asked = {"prompts": encoded, "max_new_tokens": max_new_tokens, "end_tokens": sorted(ends)}
        self._check_ranks_agree(asked | dict(sampling))
        start_s, setup = time.perf_counter(), self._plan.setup
        replica = self._groups.dp.position if self._groups else 0
        own = {number: encoded[number] for number in range(replica, len(encoded), setup.dp)}
        in_flight = setup.micro_batches if setup.pp > 1 else 1
        options = DecodeOptions(max_new_tokens, sampling, ends, on_token, len(encoded))
        if joins_replicas(setup):  # Each must run its experts for as long as any other decodes.
            numbers = range(replica, -(-len(encoded) // setup.dp) * setup.dp, setup.dp)
            own = {number: own.get(number, [0]) for number in numbers}
            options = options._replace(any_replica=lambda on: any(self._largest_of_replicas(on)))
        new = decode(self._scheduler, own, options, self._size, in_flight)
        if setup.dp > 1:
            new = {number: ids for theirs in gather_objects(new) for number, ids in theirs.items()}
        elapsed_ms = 1e3 * (time.perf_counter() - start_s)
        token_ids = [new[number] for number in range(len(encoded))]
        texts = [tokenizer.decode(ids[:-1] if ids[-1] in ends else ids) for ids in token_ids]
        return Generation(texts, token_ids, elapsed_ms)

    @property
    def activity(self) -> Activity | None:
        """What this rank is doing or waiting for; None between calls. Any thread may read it."""
        return self._scheduler.activity

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return find_tokenizer(self._plan.setup)

    def _largest_of_replicas(self, *values: int) -> list[int]:
        assert self._groups is not None
        return largest_of_all([*values], self._groups.dp.host_group)

    def _micro_batch_slices(self, batch: int) -> list[slice]:
        return micro_batch_slices(batch, self._size if self._plan.setup.pp > 1 else batch)

    def _check_ranks_agree(self, options: Mapping[str, object]) -> None:
        if not self._single_process or self._plan.setup.gpus > 1:
            check_same_plan(self._plan, options)


def _as_plan(source: Plan | Scenario, device: torch.device) -> Plan:
    if isinstance(source, Plan):
        return source
    if not isinstance(source, Scenario):
        raise InputError(
            f"InferencePipeline takes a Plan or a Scenario, not a {type(source).__name__}."
        )
    if "device" not in source.model_fields_set:
        source = source.replace(device=local_device(cpu_only=device.type == "cpu"))
    if source.mode == "training":
        return make_plan(source)
    return plan_inference(resolve_inference(source))


def _count(name: str, value: int) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or value < 1:
        raise InputError(f"{name} should be a whole number of at least 1; it is {value!r}.", name)
    return value
