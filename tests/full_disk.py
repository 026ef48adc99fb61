"""Stands in for a full disk, which only root can mount."""

import resource
from contextlib import contextmanager
from unittest.mock import patch


@contextmanager
def files_limited_to(size, pid=0):
    """Make the system refuse a process's writes past `size` bytes of any file."""
    limits = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        with patch("sys.dont_write_bytecode", True):  # An import would leave half a .pyc file.
            yield
    finally:
        resource.prlimit(pid, resource.RLIMIT_FSIZE, limits)
