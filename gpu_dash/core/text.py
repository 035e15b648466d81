"""Makes text safe to print to a terminal or a log."""


def printable(text: str) -> str:
    """Escape control characters, so that a name from disk cannot control a terminal or forge a log line."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
