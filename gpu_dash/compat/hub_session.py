"""Changes the HTTP client that `huggingface_hub` shares. Only `gpu-dash status` does this, and no app."""

import huggingface_hub


def refuse_redirects() -> None:
    """Make a redirect raise `TooManyRedirects`, so that the Hub's token never follows one.

    Call it on each thread, because before version 1.0 each has a client of its own.
    """
    huggingface_hub.get_session().max_redirects = 0
