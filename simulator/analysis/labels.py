"""Finds the jobs in one rank's torch.profiler trace, without the waits inside their labels."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence

from pipeloom.simulator.analysis.events import Event, Trace
from pipeloom.simulator.analysis.layout import Messages
from pipeloom.simulator.engine.timeline import OPTIMIZER, ClosingSpan, JobSpan
from pipeloom.simulator.schedules.jobs import Job

_JOB = r"[0-9]{1,9}[FBIW][0-9]{1,9}"
_STAGED = re.compile(rf"PP:(?:({_JOB})|\(({_JOB});({_JOB})\)OVERLAP_F_B)")
_GPIPE = re.compile(r"(F|B)(?:orward|ackward) ([0-9]{1,9})")
_RECEIVE = re.compile(r"PP:[0-9]{1,9}RECV_[FB][0-9]{1,9}")
_MESSAGE = re.compile(r"(?:c10d:|gloo|nccl):(send|recv)")
_COLLECTIVE_KERNEL = re.compile(r"[nr]ccl", re.IGNORECASE)
_SEND_FORWARD = re.compile(r"PP:([0-9]{1,9})SEND_F[0-9]{1,9}")


def fewest_stages(trace: Trace) -> int:
    """Return how many stages the pipeline must have, to notice that its last files are missing."""
    names = {event.name for event in trace.events}
    return max(
        (int(sent[1]) + 2 for sent in map(_SEND_FORWARD.fullmatch, names) if sent), default=1
    )


class _Events:
    """Events by start, for finding those that start inside a span."""

    def __init__(self, events: Sequence[Event]) -> None:
        self._events = events
        self._starts = [event.start_ms for event in events]

    def within(self, start_ms: float, end_ms: float) -> Sequence[Event]:
        return self._events[bisect_left(self._starts, start_ms) : bisect_left(self._starts, end_ms)]


class RankTrace:
    def __init__(self, trace: Trace) -> None:
        self._host = [event for event in trace.events if not event.category.startswith("gpu_")]
        self._labels = [
            e for e in self._host if _STAGED.fullmatch(e.name) or _GPIPE.fullmatch(e.name)
        ]
        self._ops = _Events([event for event in self._host if event.category == "cpu_op"])
        self._receives = _Events([event for event in self._host if event.name == "gloo:recv"])
        self._launches = _Events([e for e in self._host if e.category.startswith("cuda_")])
        self._kernels = _compute_kernels(trace)

    @property
    def has_labels(self) -> bool:
        return bool(self._labels)

    @property
    def names_stages(self) -> bool:
        return not any(_GPIPE.fullmatch(label.name) for label in self._labels)

    def forward_messages(self) -> Messages:
        """Return what the last of GPipe's forwards did. The first may also exchange shapes."""
        messages = _Events([event for event in self._host if _MESSAGE.match(event.name)])
        forwards = [label for label in self._labels if label.name.startswith("Forward")]
        names = [e.name for label in forwards[-1:] for e in messages.within(*label[:2])]
        return Messages(*(any(way in name for name in names) for way in ("recv", "send")))

    def jobs(self, own_stage: int) -> list[JobSpan]:
        """Return the jobs of every step, in order. GPipe's labels do not name `own_stage`."""
        posted = [event for event in self._host if _RECEIVE.fullmatch(event.name)]
        receive_labels = _Events(posted)
        arrivals: dict[str, float] = {}
        spans: list[JobSpan] = []
        previous_ms = -float("inf")
        for index, label in enumerate(self._labels):
            for receive in receive_labels.within(previous_ms, label.start_ms):
                arrivals[receive.name] = self._arrival_ms(receive)
            previous_ms = label.start_ms
            if match := _GPIPE.fullmatch(label.name):
                job = Job.parse(f"{own_stage}{match[1]}{match[2]}")
                found = [self._gpipe_span(job, label, self._labels[index + 1 : index + 2])]
            else:
                found = [_after_wait(span, arrivals) for span in self._staged_spans(label)]
            spans += [
                JobSpan(span.job, *self._on_device(span.start_ms, span.end_ms)) for span in found
            ]
        return spans

    def optimizer_steps(self) -> list[ClosingSpan]:
        return [
            ClosingSpan(OPTIMIZER, *self._on_device(event.start_ms, event.end_ms))
            for event in self._host
            if event.name.startswith("Optimizer.step")
        ]

    def _arrival_ms(self, label: Event) -> float:
        """gloo's receive event lasts from when it is posted until its message is there."""
        receives = self._receives.within(label.start_ms, label.end_ms)
        return max((receive.end_ms for receive in receives), default=label.start_ms)

    def _gpipe_span(self, job: Job, label: Event, following: Sequence[Event]) -> JobSpan:
        end_ms = label.end_ms
        if job.kind == "F" and following:  # The loss is computed between two labels.
            ops = self._ops.within(label.end_ms, following[0].start_ms)
            end_ms = max((op.end_ms for op in ops), default=end_ms)
        return JobSpan(job, min(self._arrival_ms(label), end_ms), end_ms)

    def _staged_spans(self, label: Event) -> Iterator[JobSpan]:
        first, *second = map(Job.parse, re.findall(_JOB, label.name))
        if not second:
            yield JobSpan(first, label.start_ms, label.end_ms)
            return
        # torch runs the forward, then the backward, which starts with autograd's first op.
        ops = self._ops.within(label.start_ms, label.end_ms)
        starts = (op.start_ms for op in ops if op.name.startswith("autograd::"))
        autograd_ms = next(starts, label.end_ms)
        ends = (op.end_ms for op in ops if op.end_ms <= autograd_ms)
        middle_ms = max(ends, default=(2 * label.start_ms + label.end_ms) / 3)
        yield JobSpan(first, label.start_ms, middle_ms)
        yield JobSpan(second[0], middle_ms, label.end_ms)

    def _on_device(self, start_ms: float, end_ms: float) -> tuple[float, float]:
        """On a GPU the host runs ahead, so a span is that of the kernels launched during it."""
        keys = (str(e.args.get("correlation")) for e in self._launches.within(start_ms, end_ms))
        kernels = [kernel for key in keys for kernel in self._kernels.get(key, ())]
        if not kernels:
            return start_ms, end_ms
        return min(kernel.start_ms for kernel in kernels), max(kernel.end_ms for kernel in kernels)


def _compute_kernels(trace: Trace) -> dict[str, list[Event]]:
    """Return the compute stream's kernels by their launch, which for a CUDA graph has many.

    Collectives and copies on other streams run beside later jobs, and a receive is a wait.
    """
    streams: defaultdict[str, list[Event]] = defaultdict(list)
    for event in trace.events:
        if event.category == "kernel" and "SendRecv" not in event.name:
            streams[str(event.args.get("stream", event.thread))].append(event)

    def compute_ms(kernels: list[Event]) -> float:
        own = (e for e in kernels if not _COLLECTIVE_KERNEL.search(e.name))
        return sum(event.end_ms - event.start_ms for event in own)

    by_launch: defaultdict[str, list[Event]] = defaultdict(list)
    for kernel in max(streams.values(), key=compute_ms, default=[]):
        by_launch[str(kernel.args.get("correlation"))].append(kernel)
    return by_launch


def _after_wait(span: JobSpan, arrivals: dict[str, float]) -> JobSpan:
    stage, kind, micro_batch = span.job
    direction = {"F": "F", "B": "B", "I": "B"}.get(kind)
    arrival_ms = arrivals.pop(f"PP:{stage}RECV_{direction}{micro_batch}", span.start_ms)
    return span._replace(start_ms=min(max(span.start_ms, arrival_ms), span.end_ms))
