"""Makes text safe to print to a terminal or a log, or to store."""

import re

# No match may begin inside a word, or a long word would be scanned again from each of its letters.
_TOKEN = re.compile(
    r"(?<![\w-])(?:(?:hf_|sk-|gh[pousr]_|github_pat_)[\w-]{20,}"
    r"|Bearer [\w.~+/=-]{16,}|eyJ[\w-]{8,}\.[\w-]+\.[\w-]+)"
)
_TERMINAL_CODE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\r")


def without_terminal_codes(text: str) -> str:
    return _TERMINAL_CODE.sub("", text)


def without_tokens(text: str) -> str:
    """Remove what looks like a Hugging Face, OpenAI, GitHub, bearer or JSON web token."""
    return _TOKEN.sub("[token removed]", text)


def storable(text: str) -> str:
    """Escape lone surrogates, which UTF-8 cannot encode."""
    return text.encode(errors="backslashreplace").decode()


def clip(text: str, limit: int = 2000) -> str:
    """Truncate a long text, and make it `storable`."""
    return storable(text if len(text) <= limit else text[:limit] + "…")


def printable(text: str) -> str:
    """Escape control characters, so that a name from disk cannot control a terminal or forge a log line."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
