"""Two network namespaces that are joined to each other, and to nothing else."""

import ctypes
import os
import subprocess
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

_CLONE_NEWNET = 0x40000000
_VETH_PAIR = ("link", "add", "name", "wire0", "type", "veth", "peer", "name", "wire1")


class Node(NamedTuple):
    holder: int  # The namespace lives as long as this process.
    interface: str
    address: str

    def ip(self, *words):
        subprocess.run(["nsenter", f"--target={self.holder}", "--net", "ip", *words], check=True)

    def set_link(self, state):
        self.ip("link", "set", "dev", self.interface, state)

    def enter(self):
        namespace = os.open(f"/proc/{self.holder}/ns/net", os.O_RDONLY)
        assert ctypes.CDLL(None).setns(namespace, _CLONE_NEWNET) == 0


def are_available():
    try:
        trial = subprocess.run(["unshare", "--net", "ip", *_VETH_PAIR], capture_output=True)
    except FileNotFoundError:
        return False
    return trial.returncode == 0


@contextmanager
def two_nodes():
    with ExitStack() as stack:
        nodes = []
        for index in range(2):
            words = ["unshare", "--net", "sh", "-c", "echo; exec cat"]  # Ends as stdin closes.
            holder = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            assert stack.enter_context(holder).stdout.readline()
            nodes.append(Node(holder.pid, f"wire{index}", f"192.0.2.{index + 1}"))
        nodes[0].ip(*_VETH_PAIR, "netns", str(nodes[1].holder))
        for node in nodes:
            node.ip("address", "add", f"{node.address}/24", "dev", node.interface)
            node.ip("link", "set", "dev", "lo", "up")
            node.set_link("up")
        yield nodes
