"""Figures for people."""


def duration(microseconds: float) -> str:
    """Three significant digits."""
    magnitude = abs(microseconds)
    scale, unit = (1e6, "s") if magnitude >= 1e6 else (1e3, "ms") if magnitude >= 1e3 else (1, "\u00b5s")
    value = microseconds / scale
    decimals = 0 if abs(value) >= 100 or not value else 1 if abs(value) >= 10 else 2
    return f"{value:,.{decimals}f} {unit}"


def size(count: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >> shift:
            return f"{count / (1 << shift):.4g} {unit}"
    return f"{count} B"
