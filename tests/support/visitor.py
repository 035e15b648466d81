"""A visitor who speaks Gradio's queue protocol, as the page does, and so sees all that the page would."""

import contextlib
import json
import socket
import uuid

import httpx


class Visit:
    def __init__(self, url, api_name, *data, session=None, headers=None, **extra):
        self._client = httpx.Client(base_url=f"{url}gradio_api", headers=headers, timeout=40)
        events = self._client.get(f"{url}config").json()["dependencies"]
        index = next(event["id"] for event in events if event["api_name"] == api_name)
        self._who = {"session_hash": session or uuid.uuid4().hex, "fn_index": index}
        joined = self._client.post("/queue/join", json={"data": data, **self._who, **extra})
        self._event_id = joined.raise_for_status().json()["event_id"]
        request = self._client.build_request("GET", "/queue/data", params=self._who)
        self._response = self._client.send(request, stream=True)

    def stop(self):
        self._client.post("/cancel", json={"event_id": self._event_id, **self._who}).raise_for_status()
        self.leave()

    def leave(self):
        # Not just closed: the app is in this process, so its workers have copies of the socket.
        with contextlib.suppress(OSError):
            self._response.extensions["network_stream"].get_extra_info("socket").shutdown(socket.SHUT_RDWR)
        self._response.close()
        self._client.close()

    def messages(self):
        """Of this event, and heartbeats. A session may still have some of an earlier one."""
        every = (json.loads(line[5:]) for line in self._response.iter_lines() if line.startswith("data:"))
        return (message for message in every if message.get("event_id") in (None, self._event_id))

    def seen(self):
        """Wait for the end. Returns items, progress and toasts, and the result or error."""
        seen = {"items": [], "progress": [], "toasts": []}
        for message in self.messages():
            if message["msg"] == "process_generating":
                seen["items"].append(message["output"]["data"])
            elif message["msg"] == "progress":
                # ZeroGPU's own bar for a cold start comes and goes with timing.
                bars = [bar["desc"] for bar in message["progress_data"] if bar["desc"] != "ZeroGPU init"]
                seen["progress"] += [bar for bar in bars if bar not in seen["progress"]]
            elif message["msg"] == "log":
                seen["toasts"].append((message["level"], message["title"], message["log"]))
            elif message["msg"] == "process_completed":
                self.leave()
                output = message["output"]
                if message["success"]:
                    return seen | {"result": output.get("data")}
                return seen | {"error": output["error"], "title": output.get("title")}
        raise AssertionError(f"the stream ended early: {seen}")
