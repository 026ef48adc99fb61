"""The settings of `pipeloom serve`."""

from dataclasses import dataclass, field
from ipaddress import ip_address
from pathlib import Path

from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.base.limits import MAX_AMOUNT, MIB
from pipeloom.simulator.spec.run_options import LauncherName

TOKEN_VARIABLE = "PIPELOOM_TOKEN"
_MIN_TOKEN_CHARS = 8


@dataclass(frozen=True)
class Settings:
    data_dir: Path = Path("pipeloom-data")
    host: str = "127.0.0.1"
    port: int = 8000
    token: str | None = field(default=None, repr=False)
    allowed_hosts: tuple[str, ...] = ()  # Further names under which clients reach the service.
    workers: int = 2  # In each worker pool.
    queue_limit: int = 32  # Requests that may wait for each pool, and runs that may wait.
    time_limit_s: float = 120.0
    launcher: LauncherName = "local"
    sbatch_options: tuple[str, ...] = ()
    upload_limit_mib: float = 4096.0  # For each file.

    @property
    def max_file_bytes(self) -> int:
        return int(self.upload_limit_mib * MIB)

    def __post_init__(self) -> None:
        if not 0 <= self.upload_limit_mib <= MAX_AMOUNT:
            raise InputError("--upload-limit should be a number of MiB, or 0 for no uploads.")
        if self.token is None and not is_loopback(self.host):
            raise InputError(
                f"--host '{self.host}' lets other machines in, so it needs a bearer token. "
                f"Set {TOKEN_VARIABLE} to a secret, such as the output of `openssl rand -hex 16`."
            )
        if self.token is not None and not _fits_a_header(self.token):
            raise InputError(
                f"the token should be at least {_MIN_TOKEN_CHARS} printable ASCII characters, "
                "without spaces."
            )


def is_loopback(host: str) -> bool:
    """Say whether a name or address can only mean this machine. Looks nothing up."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _fits_a_header(token: str) -> bool:
    return len(token) >= _MIN_TOKEN_CHARS and all("!" <= character <= "~" for character in token)
