"""Two stages per rank, placed in a V: one on the way down the ranks, and one on the way back up.

The stage that holds its activations longest shares a rank with the one that holds them for the
shortest time, so every rank needs about the same memory.
"""

from pipeloom.simulator.schedules.jobs import Job, make_job
from pipeloom.simulator.schedules.phases import Pass, numbered, passes
from pipeloom.simulator.schedules.shape import Shape

_PERIOD = 6  # A rank's jobs per micro-batch: F, I and W of two stages.


class _Passes:
    """One stage's passes, as lists that can be added and repeated."""

    def __init__(self, stage: int) -> None:
        self.f: list[Pass] = [(stage, "F")]
        self.b: list[Pass] = [(stage, "B")]
        self.i: list[Pass] = [(stage, "I")]
        self.w: list[Pass] = [(stage, "W")]


def zb_v(shape: Shape, rank: int) -> list[Job]:
    """No idle time within a rank's span, at 1F1B's memory (Qi et al., 2024, section 6)."""
    down, up = map(_Passes, _stages(shape, rank))
    depth = shape.pp - rank  # The ranks from this one to the bottom of the V.
    steady = max(shape.micro_batches, 2 * shape.pp - 1) - shape.pp
    fill = down.f * (2 * depth - 1) + (up.f + down.f) * rank + (up.f + up.i + up.w) * depth
    full = (down.f + down.i + down.w + up.f + up.i + up.w) * steady
    drain = (down.i + up.i) * rank + (down.i + down.w) * depth + up.w * rank + down.w * rank
    return numbered(fill + full + drain, shape.micro_batches)


def dual_pipe_v(shape: Shape, rank: int) -> list[Job]:
    """DeepSeek's DualPipe, cut in half. A forward goes with the other stage's whole backward."""
    down, up = map(_Passes, _stages(shape, rank))
    below = shape.pp - rank - 1
    steady = max(shape.micro_batches - 2 * shape.pp, 0) + rank + 1
    fill = down.f * 2 * below + (down.f + up.f) * (rank + 1) + (up.i + up.w + up.f) * below
    full = (down.f + up.b + up.f + down.b) * steady + (up.b + up.f + down.b) * below
    # Once the forwards are done, half of the paired backwards are split, and all that follow.
    whole = ((up.b + down.b) * (rank + 1))[: rank + 1]
    split = ((up.i + down.i) * (rank + 1))[rank + 1 :]
    weights = ((up.w + down.w) * (rank + 1))[rank + 1 :] + down.w * below
    drain = [each for weight in weights[:below] for each in (weight, *down.i)] + weights[below:]
    return numbered(fill + full + whole + split + drain, shape.micro_batches)


def v_half(shape: Shape, rank: int) -> list[Job]:
    """Half of 1F1B's memory (Qi et al., "Pipeline Parallelism with Controllable Memory", 2024).

    Every micro-batch takes the same slots, one period after the one before.
    """
    down, up = _stages(shape, rank)
    slots = {
        slot + _PERIOD * micro_batch: make_job((stage, kind, micro_batch))
        for slot, (stage, kind) in _v_half_block(shape, rank).items()
        for micro_batch in range(shape.micro_batches)
    }
    jobs = [slots[slot] for slot in sorted(slots)]
    # The ends have gaps. Forwards fill the first, as far as memory allows, and Ws the last.
    warm_up = min(2 * (shape.pp - rank) - 1, shape.pp - rank // 2, shape.micro_batches)
    first = passes(down, "F", range(warm_up))
    drain = jobs[jobs.index(Job(up, "F", shape.micro_batches - 1)) :]
    last = [job for job in drain if job.stage == up and job.kind == "W"]
    moved = {*first, *last}
    return first + [job for job in jobs if job not in moved] + last


def _v_half_block(shape: Shape, rank: int) -> dict[int, Pass]:
    """A pass takes two slots per rank going down the V and one coming up; ZBV's take 4 and 2."""
    down, up = _stages(shape, rank)
    going_down, coming_up = 2 * rank, 3 * shape.pp - 2 - rank
    # The backward starts where none of its slots meets a forward's of another micro-batch.
    turn = 3 * shape.pp - 1 + (0 if shape.pp % 2 else 3)
    block: dict[int, Pass] = {going_down: (down, "F"), coming_up: (up, "F")}
    backwards = {turn + going_down: up, turn + 1 + coming_up: down}
    block |= {slot: (stage, "I") for slot, stage in backwards.items()}
    for slot, stage in backwards.items():
        taken = {other % _PERIOD for other in block}
        block[next(s for s in range(slot, slot + _PERIOD) if s % _PERIOD not in taken)] = stage, "W"
    return block


def _stages(shape: Shape, rank: int) -> tuple[int, int]:
    return rank, 2 * shape.pp - 1 - rank
