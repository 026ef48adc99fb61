"""What the run queue asks of a launcher: submit, poll, cancel and reattach."""

from typing import NamedTuple, Protocol

from pipeloom.api.runs.admission import Need
from pipeloom.api.runs.request import RunRequest
from pipeloom.api.store.plans import PlanSummary
from pipeloom.api.store.runs import RunOutcome, RunState


class Submission(NamedTuple):
    run_id: str
    request: RunRequest
    need: Need


class LaunchedRun(Protocol):
    async def poll(self) -> RunState | RunOutcome | None:
        """Wait for the next change. None means that the run goes on without this server."""

    async def cancel(self) -> None:
        """Have `poll` return an outcome once none of the run's processes is left."""

    def release(self) -> None:
        """The server is stopping, so have `poll` return an outcome or None soon."""


class Launcher(Protocol):
    name: str
    has_own_queue: bool
    """Whether a submitted run stays `queued` until `poll` says otherwise."""

    def admit(self, plan: PlanSummary, request: RunRequest, verify_gib: float) -> Need:
        """Return what the run needs, or raise if waiting would not give it that."""

    def has_room(self, need: Need) -> bool: ...

    def submit(self, submission: Submission) -> LaunchedRun:
        """Take the run. Whatever is slow or can fail happens in its first `poll`."""

    async def reattach(self, run_id: str, request: RunRequest) -> LaunchedRun | RunOutcome:
        """Take over a run that an earlier server had submitted, or was about to."""
