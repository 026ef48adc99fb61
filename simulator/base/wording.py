"""Formats times, sizes, percentages and settings for messages and tables."""


def duration(ms: float) -> str:
    """Return a time with four significant digits, in the unit that suits it."""
    if ms >= 10_000:
        return f"{ms / 1000:,.4g} s" if ms < 1e7 else f"{ms / 1000:,.0f} s"
    return f"{ms:,.4g} ms" if ms >= 0.1 or ms == 0 else f"{ms * 1000:.4g} µs"


def memory(gib: float) -> str:
    if 0 < abs(gib) < 0.1:
        return f"{gib * 1024:.3g} MiB"
    return f"{gib:,.3g} GiB" if abs(gib) < 100 else f"{gib:,.0f} GiB"


def amount(number: float) -> str:
    """Return three significant digits, or more before the decimal point."""
    return f"{number:.3g}" if number < 100 else f"{number:,.0f}"


def percent(share: float) -> str:
    return f"{share:.1%}"


def setting(key: str, value: object) -> str:
    """Return a scenario key and its value as a YAML file has them."""
    if isinstance(value, tuple):
        return f"{key}: [{', '.join(map(str, value))}]"
    return f"{key}: {str(value).lower() if isinstance(value, bool) else value}"
