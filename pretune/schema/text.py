"""Text that came from users, files or servers."""

import re

_BREAKS = re.compile("[\t-\r\x85\u2028\u2029]")
# Control characters, the marks that turn the direction of writing, and surrogates, which cannot be encoded.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, instead: str | None = None) -> str:
    """On one line, and with control characters spelled out or replaced, so that it cannot steer a terminal."""
    return _CONTROLS.sub(lambda control: instead or repr(control[0])[1:-1], _BREAKS.sub(" ", text))
