"""An ops file gives the overlap planner two op lists of the user's own."""

from collections.abc import Mapping
from typing import get_args

from pydantic import Field

from pipeloom.simulator.base.documents import format_of, read_document
from pipeloom.simulator.base.schema import Amount, Index, LongList, Schema, normal_key
from pipeloom.simulator.base.text import StrPath
from pipeloom.simulator.planning.overlap.paddle import WINDOW_US
from pipeloom.simulator.planning.overlap.streams import OpLists, StreamOp
from pipeloom.simulator.spec.mesh import CollectiveKind

_MAX_OPS = 100_000


class OpsFile(Schema):
    """Two lists of `[name, cost_us]`. A collective takes `window_us` and slows nothing."""

    name: str = ""
    window_us: Amount = WINDOW_US
    forward: list[tuple[str, Amount]] = Field(max_length=_MAX_OPS)
    backward: list[tuple[str, Amount]] = Field(max_length=_MAX_OPS)
    forward_cuts: LongList[Index] | None = None
    """Cuts that another tool made, to compare with."""
    backward_cuts: LongList[Index] | None = None

    def lists(self) -> OpLists:
        def op(name: str, us: float) -> StreamOp:
            collective = normal_key(name) in get_args(CollectiveKind)
            return StreamOp(name, self.window_us if collective else us, collective)

        return OpLists(
            tuple(op(*entry) for entry in self.backward),
            tuple(op(*entry) for entry in self.forward),
        )


def read_ops_file(path: StrPath) -> OpsFile | None:
    """Return None for a file of another kind, such as a scenario."""
    if format_of(path) is None:
        return None
    document = read_document(path)
    if isinstance(document, Mapping) and {"forward", "backward"} & set(map(normal_key, document)):
        return OpsFile.parse(document, str(path))
    return None
