"""A real Slurm of two nodes on loopback, with all its files in a scratch folder."""

import getpass
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.api.serving import eventually

NODES = ("node1", "node2")
_PATH = f"{os.environ['PATH']}:/usr/sbin"

_CONFIGURATION = """\
ClusterName=pipeloom
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket,cred_expire=10
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MessageTimeout=4
EnforcePartLimits=ALL
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=node1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=4
NodeName=node2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=4
PartitionName=main Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


def is_installed():
    names = ("slurmctld", "slurmd", "munged", "sbatch")
    return all(shutil.which(name, path=_PATH) for name in names)


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.configuration = folder / "slurm.conf"
        self._environment = os.environ | {"SLURM_CONF": str(self.configuration), "PATH": _PATH}
        self._daemons = {}

    def call(self, *words, check=True):
        done = subprocess.run(
            [*map(str, words)], env=self._environment, capture_output=True, text=True, timeout=60
        )
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def state(self, job_id):
        return self.call("squeue", "-h", "-tall", f"-j{job_id}", "-o%T")

    def job_ids(self):
        """Return those of all jobs so far."""
        return set(self.call("squeue", "-h", "-tall", "-o%A").split())

    def start_now(self, job_id):
        """Slurm lets a requeued job wait until its old credential has expired."""
        eventually(lambda: self.state(job_id) == "PENDING")
        time.sleep(2)  # A credential made in the second of that one's revocation is refused too.
        self.call("scontrol", "update", f"JobId={job_id}", "StartTime=now", check=False)

    def lose(self, node, job_id, reason):
        """Kill a node's daemon and its job, and tell the controller without waiting for it."""
        listing = self.call("scontrol", "listpids", job_id, node).splitlines()[1:]
        tasks = [psutil.Process(int(line.split()[0])) for line in listing]
        steps = {task.parent() for task in tasks if task.parent().name() == "slurmstepd"}
        doomed = [*steps, *(each for step in steps for each in step.children(recursive=True))]
        assert doomed
        self.stop(node)
        for process in doomed:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.call("scontrol", "update", f"NodeName={node}", "State=DOWN", f"Reason={reason}")

    def start(self, name):
        key, munge = self.folder / "munge.key", self.folder / "munge"
        command = {
            "munged": [
                *("munged", "--foreground", "--force", f"--key-file={key}"),
                *(f"--{what}-file={munge}.{what}" for what in ("pid", "seed")),
                f"--socket={munge}.socket",
            ],
            "slurmctld": ["slurmctld", "-D"],
        }.get(name, ["slurmd", "-D", "-N", name])
        with (self.folder / f"{name}.out").open("a") as log:
            self._daemons[name] = subprocess.Popen(
                command, env=self._environment, stdout=log, stderr=log, cwd=self.folder
            )

    def stop(self, name):
        daemon = self._daemons.pop(name)
        daemon.terminate()
        try:
            daemon.wait(20)
        finally:
            daemon.kill()

    def wait_until_idle(self):
        def is_idle():
            for name, daemon in self._daemons.items():
                assert daemon.poll() is None, (self.folder / f"{name}.out").read_text()
            return self.call("sinfo", "-h", "-pmain", "-o%T", check=False) == "idle"

        eventually(is_idle, 60)

    def reset(self):
        """Undo whatever a test has done."""
        for name in {"slurmctld", *NODES} - self._daemons.keys():
            self.start(name)
        eventually(lambda: "UP" in self.call("scontrol", "ping", check=False), 60)
        self.call("scancel", f"--user={getpass.getuser()}")
        eventually(lambda: not self.call("squeue", "-h"), 90)
        self.call("scontrol", "update", f"NodeName={','.join(NODES)}", "State=RESUME", check=False)
        self.wait_until_idle()


def _free_ports(count):
    with ExitStack() as stack:
        servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
        return [stack.enter_context(server).getsockname()[1] for server in servers]


@contextmanager
def running_cluster():
    # Not pytest's folder, whose path is too long for the name of a socket.
    with tempfile.TemporaryDirectory(prefix="slurm-") as name, ExitStack() as stack:
        cluster = Cluster(Path(name))
        (cluster.folder / "munge.key").write_bytes(secrets.token_bytes(128))
        (cluster.folder / "munge.key").chmod(0o600)
        host, user = socket.gethostname().partition(".")[0], getpass.getuser()
        cluster.configuration.write_text(
            _CONFIGURATION.format(folder=name, host=host, user=user, ports=_free_ports(3))
        )
        for daemon in ("munged", "slurmctld", *NODES):
            cluster.start(daemon)
            stack.callback(cluster.stop, daemon)
            eventually((cluster.folder / "munge.socket").exists, 30)
        cluster.wait_until_idle()
        stack.callback(cluster.reset)
        yield cluster
