"""Serves the emulated scheduler over HTTP on loopback, with the routes that `spaces/zero/api.py` calls."""

from __future__ import annotations

import json
import select
import time
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from . import notices
from .scheduler import Lease, Refusal, Scheduler

_PING_S = 0.5
_AUTH_LEVELS = {"free": "regular", "pro": "pro"}


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.scheduler = scheduler
        self.url = f"http://127.0.0.1:{self.server_port}"

    def service_actions(self) -> None:
        self.scheduler.expire()


class _Handler(BaseHTTPRequestHandler):
    server: Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, format: str, *args: object) -> None:
        pass

    def do_GET(self) -> None:
        state = self.server.scheduler.state()
        answers = {"/queue-size": state["waiting"], "/state": state}
        self._reply(HTTPStatus.OK if self.path in answers else HTTPStatus.NOT_FOUND, answers.get(self.path))

    def do_POST(self) -> None:
        url, scheduler = urlsplit(self.path), self.server.scheduler
        query = dict(parse_qsl(url.query))
        try:
            if url.path == "/schedule":
                return self._schedule(query)
            if url.path == "/allow":
                found = scheduler.allow(query["allowToken"], int(query["pid"]))
            elif url.path == "/release":
                found = scheduler.release(query["allowToken"], query.get("fail") == "true")
            else:
                found = url.path == "/startup-report"
            self._reply(HTTPStatus.OK if found else HTTPStatus.NOT_FOUND, None)
        except (KeyError, ValueError) as error:
            self._reply(HTTPStatus.BAD_REQUEST, {"detail": repr(error)})
        except ConnectionError:
            pass  # The worker was killed during its request.

    def _schedule(self, query: dict[str, str]) -> None:
        scheduler, visitor = self.server.scheduler, query.get("token")
        level = _AUTH_LEVELS.get(scheduler.rules.tier) if visitor else None
        headers = {} if level is None else {"X-Authenticated": level}
        duration_s = float(query.get("durationSeconds", 60))
        answer = scheduler.request(query["taskId"], visitor, duration_s, query.get("gpuSize"))
        if isinstance(answer, Refusal):
            if visitor is None and answer.reason == "quota-exceeded":  # The client blames Gradio's examples.
                notices.warn(
                    f"A call with no visitor, as at import, asked for {duration_s:g} s, and "
                    f"{int(answer.left_s)} s of quota are left. Give more with --quota or --tier."
                )
            body = {"left": int(answer.left_s), "wait": int(answer.wait_s) or 1}
            self._reply(HTTPStatus.TOO_MANY_REQUESTS, body, headers | {"X-Approve-Result": answer.reason})
        elif answer.granted.is_set():
            self._reply(HTTPStatus.OK, self._grant_body(answer), headers)
        else:
            self._stream_queue_events(answer, headers)

    def _stream_queue_events(self, lease: Lease, headers: dict[str, str]) -> None:
        """Stream events to a queued client until its request is granted or times out."""
        scheduler = self.server.scheduler
        deadline = time.monotonic() + scheduler.rules.queue_timeout_s
        stream = {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"}
        try:
            self._send_headers(HTTPStatus.OK, headers | stream | {"X-Queuing-Reason": "node"})
            while not lease.granted.wait(min(_PING_S, deadline - time.monotonic())):
                if time.monotonic() >= deadline:
                    scheduler.withdraw(lease)
                    self._send_event("event: failed")
                    break
                self._send_event("event: ping")
            else:
                self._send_event(f"event: succeeded\ndata: {json.dumps(self._grant_body(lease))}")
        except ConnectionError:
            scheduler.withdraw(lease)
        else:
            self.wfile.write(b"0\r\n\r\n")

    def _send_event(self, text: str) -> None:
        """Send one server-sent event as one HTTP chunk, because the client parses each chunk separately."""
        # Check whether the client has closed the connection, because the first write to a closed connection
        # raises no error.
        if select.select([self.connection], [], [], 0)[0]:
            raise ConnectionError
        data = f"{text}\n\n".encode()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def _reply(self, status: HTTPStatus, body: object, headers: dict[str, str] | None = None) -> None:
        data = json.dumps(body).encode()
        self._send_headers(
            status, {"Content-Type": "application/json", "Content-Length": str(len(data))} | (headers or {})
        )
        self.wfile.write(data)

    def _send_headers(self, status: HTTPStatus, headers: dict[str, str]) -> None:
        self.send_response(status)
        # The client makes a connection for each request and never closes it, so the server must close it.
        for name, value in (headers | {"Connection": "close"}).items():
            self.send_header(name, value)
        self.end_headers()

    def _grant_body(self, lease: Lease) -> dict[str, object]:
        assert lease.gpu is not None
        return {
            "idle": lease.warm,
            "nvidiaIndex": lease.gpu,
            "nvidiaUUID": self.server.scheduler.rules.uuid_of(lease.gpu),
            "allowToken": lease.token,
        }
