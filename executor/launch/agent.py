"""torchrun for a scheduler's task: `python -m pipeloom.executor.launch.agent ARGUMENTS`.

It differs from the `torchrun` command in three ways. It forwards SIGTERM and SIGUSR1, and then
leaves the ranks all the time that they need to save. It exits with a failed rank's status, and
without a traceback. And under Slurm it takes the node's rank from the environment.
"""

import logging
import os
import signal
import sys
from contextlib import suppress

import psutil
from torch.distributed import DistError, run
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from pipeloom.executor.launch.signals import STOP_SIGNALS


def _forward(number: int, _: object) -> None:
    ranks = psutil.Process().children()
    if not ranks:
        os._exit(128 + number)
    for rank in ranks:
        with suppress(psutil.NoSuchProcess):
            rank.send_signal(number)


def main(arguments: list[str]) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, _forward)
    logging.disable(logging.ERROR)  # The ranks say what has gone wrong.
    own = ["--signals-to-handle=SIGINT,SIGHUP,SIGQUIT"]
    if node := os.environ.get("SLURM_NODEID"):
        own.append(f"--node-rank={node}")
    try:
        run.run(run.parse_args([*own, *arguments]))
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode >= 0:
            sys.exit(failure.exitcode)
        name = signal.Signals(-failure.exitcode).name
        print(f"Error: rank {rank} was killed by {name}.", file=sys.stderr)
        sys.exit(128 - failure.exitcode)
    except DistError as error:
        sys.exit(f"Error: the nodes did not all meet: {str(error).splitlines()[0]}")


if __name__ == "__main__":
    main(sys.argv[1:])
