"""Carries trees of tensors between the ranks of a pipeline. It knows nothing of plans or jobs."""

from pipeloom.executor.comm.transport.transfers import Incoming, Outgoing, Transfer, Transport
from pipeloom.executor.comm.transport.wire import Wire

__all__ = ["Incoming", "Outgoing", "Transfer", "Transport", "Wire"]
