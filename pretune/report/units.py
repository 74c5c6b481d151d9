"""Times, sizes and counts as text."""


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


def figure(value: float) -> str:
    """Three significant digits, with no exponent for a large value."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def share(part: float, whole: float) -> str:
    """Never 0% for some, nor 100% for less than all."""
    text = f"{part / (whole or 1):.0%}"
    return "under 1%" if text == "0%" and part else "over 99%" if text == "100%" and part < whole else text


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
