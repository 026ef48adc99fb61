"""Point-to-point transfers of pytrees between pipeline ranks. Independent of plans and jobs."""

from pipeloom.executor.comm.transport.transfers import Incoming, Outgoing, Transfer, Transport
from pipeloom.executor.comm.transport.wire import Wire

__all__ = ["Incoming", "Outgoing", "Transfer", "Transport", "Wire"]
