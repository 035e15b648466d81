"""Stand in for a chat's webhook, and print each alert that it gets."""

import json
from http.server import BaseHTTPRequestHandler, HTTPServer


class Webhook(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        alert = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        print(alert["text"], flush=True)
        self.send_response_only(204)
        self.end_headers()


server = HTTPServer(("127.0.0.1", 0), Webhook)
print(f"export GPU_DASH_WEBHOOK_URL=http://127.0.0.1:{server.server_port}/", flush=True)
server.serve_forever()
