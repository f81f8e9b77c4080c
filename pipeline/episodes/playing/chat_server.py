"""Serves OpenAI's chat completions on loopback, for one attempt at one episode."""

import contextlib
import json
import secrets
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from rollq.pipeline.episodes.playing.chat_format import MODEL, BadRequest, Body, chunks_of

LOOPBACK = "127.0.0.1"
# Takes a request and whether its client has sent it before, and returns the completion.
Complete = Callable[[Body, bool], Body]


def serve_chat(complete: Complete) -> tuple[str, str]:
    """Starts a server that ends with this process, and returns its base URL and its key."""
    server = _Server(complete)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://{LOOPBACK}:{server.server_address[1]}/v1", server.key


class _Server(ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, complete: Complete) -> None:
        super().__init__((LOOPBACK, 0), _Handler)
        self.complete = complete
        self.key = f"rollq-{secrets.token_hex(16)}"

    def finish_request(self, request: Any, client_address: Any) -> None:
        with contextlib.suppress(ConnectionError):  # The client has stopped waiting.
            super().finish_request(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: _Server

    def do_GET(self) -> None:
        if self._is_allowed("/v1/models"):
            model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "rollq"}
            self._send_json(HTTPStatus.OK, {"object": "list", "data": [model]})

    def do_POST(self) -> None:
        if not self._is_allowed("/v1/chat/completions"):
            return
        try:
            request = self._read_request()
            # OpenAI's clients count their own retries in this header.
            is_retry = self.headers.get("x-stainless-retry-count", "0") != "0"
            completion = self.server.complete(request, is_retry)
        except BadRequest as error:
            self._send_error(HTTPStatus.BAD_REQUEST, str(error), error.code)
            return
        if not request.get("stream"):
            self._send_json(HTTPStatus.OK, completion)
            return
        with_usage = bool((request.get("stream_options") or {}).get("include_usage"))
        events = [*map(json.dumps, chunks_of(completion, with_usage=with_usage)), "[DONE]"]
        text = "".join(f"data: {event}\n\n" for event in events)
        self._send(HTTPStatus.OK, "text/event-stream", text)

    def log_message(self, format: str, *arguments: Any) -> None:
        """Logs nothing."""

    def _is_allowed(self, path: str) -> bool:
        """Returns whether the request has the key and is for this path, or else refuses it."""
        given = self.headers.get("Authorization", "").encode()
        if not secrets.compare_digest(given, f"Bearer {self.server.key}".encode()):
            text = "the key is not this episode's. Use the api_key that the agent was given."
            self._send_error(HTTPStatus.UNAUTHORIZED, text, "invalid_api_key")
            return False
        if self.path.partition("?")[0] != path:
            text = "only /v1/chat/completions and /v1/models are served. Use chat completions."
            self._send_error(HTTPStatus.NOT_FOUND, text)
            return False
        return True

    def _read_request(self) -> Body:
        try:
            request = json.loads(self.rfile.read(int(self.headers.get("Content-Length", "0"))))
        except (ValueError, RecursionError):
            request = None
        if not isinstance(request, dict):
            raise BadRequest("send a JSON object, with its Content-Length.")
        return request

    def _send_error(self, status: HTTPStatus, message: str, code: str | None = None) -> None:
        error = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
        self._send_json(status, {"error": error})

    def _send_json(self, status: HTTPStatus, body: Body) -> None:
        self._send(status, "application/json", json.dumps(body))

    def _send(self, status: HTTPStatus, content_type: str, text: str) -> None:
        content = text.encode()
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)
