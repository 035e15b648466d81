"""A loopback server that stands in for a webhook, the Hub or a stranger's app."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Request(NamedTuple):
    path: str
    headers: dict
    """The names are in lower case."""
    json: object


class Server:
    """`answer` gets each request, and returns a status, then perhaps a body, and then perhaps headers.

    A body is text, something to send as JSON, or a function that writes to the connection.
    """

    def __init__(self, answer):
        self.answer, self.requests, self.closing = answer, [], threading.Event()

    def has_seen(self, secret):
        return secret in repr(self.requests)


@contextlib.contextmanager
def loopback(answer=lambda request: (204,)):
    server = Server(answer)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            sent = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
            request = Request(self.path, {name.lower(): value for name, value in self.headers.items()}, sent)
            server.requests.append(request)
            with contextlib.suppress(OSError):
                self.reply(*server.answer(request))

        do_POST = do_GET

        def reply(self, status, body="", headers=()):
            self.send_response_only(status)
            for name, value in dict(headers).items():
                self.send_header(name, value)
            self.end_headers()
            if callable(body):
                body(self.wfile)
            else:
                self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listening:
        server.url = f"http://127.0.0.1:{listening.server_port}"
        threading.Thread(target=listening.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            listening.shutdown()
