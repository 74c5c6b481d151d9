import pytest

from pretune.schema.text import printable


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("two\nlines\tof it", "two lines of it"),
        ("\x1b[2J\x9b\u202e\udc80", r"\x1b[2J\x9b\u202e\udc80"),
        ("caf\u00e9\u00a0\u0645\u06cc\u200c \\n", "caf\u00e9\u00a0\u0645\u06cc\u200c \\n"),
    ],
)
def test_only_what_could_steer_a_terminal_is_changed(text, shown):
    assert printable(text) == shown == printable(shown)
