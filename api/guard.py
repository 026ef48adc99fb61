"""Who may ask: the checks on Host, Origin and the bearer token that come before any route."""

import secrets
import socket
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from pipeloom.api.problems import ProblemError
from pipeloom.api.settings import Settings, is_loopback

# Plotly sets styles inline, and compiles its WebGL traces with `eval`.
SAFETY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; script-src 'self' 'unsafe-eval'; style-src 'self' 'unsafe-inline'; "
        "img-src 'self' data: blob:; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
}


def check_request(settings: Settings, path: str, headers: Headers) -> None:
    """Raise `ProblemError` unless the request may go on to its route."""
    host = headers.get("host", "").lower()
    if not _goes_by(settings, _name_in(f"//{host}")):
        raise ProblemError(
            "foreign-host",
            f"Host '{host[:100]}' is not this service's. If it is, start with --allow-host NAME.",
        )
    origin = headers.get("origin")
    if origin is not None and not _is_own_page(settings, origin.lower(), host):
        raise ProblemError(
            "foreign-origin", f"pages from '{origin[:100]}' may not use this service."
        )
    if settings.token is not None and not is_open(path):
        scheme, _, token = headers.get("authorization", "").partition(" ")
        matches = secrets.compare_digest(token.strip().encode(), settings.token.encode())
        if scheme.lower() != "bearer" or not matches:
            raise ProblemError("unauthorized", "send the header 'Authorization: Bearer TOKEN'.")


def is_open(path: str) -> bool:
    """The dashboard's files hold no data, and must load before they can ask for the token."""
    return path in ("/", "/healthz") or path.startswith("/static/")


def _goes_by(settings: Settings, name: str) -> bool:
    """A site can point its own name at this machine, so unknown names are refused."""
    if is_loopback(name) or name in settings.allowed_hosts:
        return True
    if is_loopback(settings.host):
        return False
    return _is_address(name) or name in (settings.host.lower(), socket.gethostname().lower())


def _is_own_page(settings: Settings, origin: str, host: str) -> bool:
    # A proxy may rewrite Host, which leaves its name in Origin alone.
    same = origin in (f"http://{host}", f"https://{host}")
    return same or _name_in(origin) in settings.allowed_hosts


def _name_in(url: str) -> str:
    try:
        parts = urlsplit(url)
    except ValueError:
        return ""
    return "" if "@" in parts.netloc else parts.hostname or ""


def _is_address(name: str) -> bool:
    try:
        ip_address(name)
    except ValueError:
        return False
    return True
