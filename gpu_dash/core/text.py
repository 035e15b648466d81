"""Text for a terminal or a log."""


def printable(text: str) -> str:
    """A name from an archive or a folder must not be able to steer a terminal, or forge a line of the log."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
