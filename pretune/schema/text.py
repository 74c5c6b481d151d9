"""Text that came from users, files or servers."""


def printable(text: str) -> str:
    """With control characters spelled out, so that it cannot steer a terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
