"""Records when a layer's collectives start and are awaited, among other events."""

from contextlib import ExitStack, contextmanager
from unittest import mock

from pipeloom.executor.parallel.tensor.peers import InFlight, Peers


class RecordedWork:
    def __init__(self, work, name, events):
        self._work, self._name, self._events = work, name, events
        events.append(name)

    def wait(self):
        self._events.append(f"wait {self._name}")
        self._work.wait()


@contextmanager
def recorded_collectives(events):
    """Append "all_gather", later "wait all_gather", and so on to `events`."""

    def recorded(start, name_of):
        def replacement(peers, tensor):
            result, work = start(peers, tensor)
            return InFlight(result, work and RecordedWork(work, name_of(peers), events))

        return mock.patch.object(Peers, start.__name__, replacement)

    def sum_name(peers):
        return "reduce_scatter" if peers.sequence_parallel else "all_reduce"

    with ExitStack() as patches:
        patches.enter_context(recorded(Peers.start_gather, lambda peers: "all_gather"))
        patches.enter_context(recorded(Peers.start_reduce, sum_name))
        yield events
