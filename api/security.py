"""Checks of Host, Origin and the bearer token, and the security headers."""

import secrets
import socket
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from pipeloom.api.problems import ProblemError
from pipeloom.api.settings import Settings, is_loopback

# Plotly sets styles inline, and compiles its WebGL traces with `eval`.
SECURITY_HEADERS = {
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
    if not _is_allowed_host(settings, _hostname(f"//{host}")):
        raise ProblemError(
            "foreign-host",
            f"Host '{host[:100]}' is not this service's. If it is, start with --allow-host NAME.",
        )
    origin = headers.get("origin")
    if origin is not None and not _is_allowed_origin(settings, origin.lower(), host):
        raise ProblemError(
            "foreign-origin", f"pages from '{origin[:100]}' may not use this service."
        )
    if settings.token is not None and not is_public(path):
        scheme, _, token = headers.get("authorization", "").partition(" ")
        matches = secrets.compare_digest(token.strip().encode(), settings.token.encode())
        if scheme.lower() != "bearer" or not matches:
            raise ProblemError("unauthorized", "send the header 'Authorization: Bearer TOKEN'.")


def is_public(path: str) -> bool:
    """The dashboard's files hold no data, and must load before they can ask for the token."""
    return path in ("/", "/healthz") or path.startswith("/static/")


def _is_allowed_host(settings: Settings, name: str) -> bool:
    """Unknown names are refused, against DNS rebinding."""
    if is_loopback(name) or name in settings.allowed_hosts:
        return True
    if is_loopback(settings.host):
        return False
    return _is_address(name) or name in (settings.host.lower(), socket.gethostname().lower())


def _is_allowed_origin(settings: Settings, origin: str, host: str) -> bool:
    # A proxy may rewrite Host, which leaves its name in Origin alone.
    same = origin in (f"http://{host}", f"https://{host}")
    return same or _hostname(origin) in settings.allowed_hosts


def _hostname(url: str) -> str:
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
