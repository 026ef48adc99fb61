"""A folder's files as a tar archive, a piece at a time. `tarfile` writes only whole files."""

import os
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from pipeloom.simulator.base.limits import MIB

_END = bytes(2 * tarfile.BLOCKSIZE)


class Archive:
    """It opens the files at once, so it stays whole even if the folder is deleted meanwhile."""

    def __init__(self, folder: Path) -> None:
        self._members: list[tuple[bytes, BinaryIO, int]] = []
        for path in sorted(folder.rglob("*")):
            name = path.relative_to(folder)
            is_hidden = any(part.startswith(".") for part in name.parts)
            if path.is_file() and not (path.is_symlink() or is_hidden):
                stream, member = path.open("rb"), tarfile.TarInfo(name.as_posix())
                status = os.fstat(stream.fileno())
                member.size, member.mtime = status.st_size, int(status.st_mtime)
                self._members.append((member.tobuf(), stream, member.size))

    @property
    def size(self) -> int:
        members = (len(header) + size + _padding(size) for header, _, size in self._members)
        return sum(members) + len(_END)

    def __iter__(self) -> Iterator[bytes]:
        for header, stream, size in self._members:
            yield header
            while piece := stream.read(MIB):
                yield piece
            yield bytes(_padding(size))
        yield _END

    def close(self) -> None:
        for _, stream, _ in self._members:
            stream.close()


def _padding(size: int) -> int:
    return -size % tarfile.BLOCKSIZE
