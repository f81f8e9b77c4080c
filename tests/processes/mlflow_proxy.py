"""A loopback proxy before a real MLflow server, which can refuse or hold up requests."""

import contextlib
import http.client
from http.server import BaseHTTPRequestHandler
from typing import NamedTuple

from tests.processes.loopback_server import LoopbackServer

# Answers, as a status and a text.
TOO_LARGE = 413, "<h1>413 Request Entity Too Large</h1>"
AWAY = 503, "No healthy upstream"


class Request(NamedTuple):
    path: str
    body: bytes
    # Whether it brings an artifact.
    is_upload: bool


class MlflowProxy(LoopbackServer):
    """Serves at `url` during a `with` block, and answers 503 while the MLflow at `port` is away.

    Its `rule` is given each request, and returns an answer, or None to pass the request on.
    """

    def __init__(self, port):
        super().__init__(_Handler)
        self.mlflow_port = port
        self.stop_refusing()

    def refuse_uploads(self, answer=TOO_LARGE):
        """rollq leaves an artifact out after TOO_LARGE, and tries it again after AWAY."""
        self.rule = lambda request: answer if request.is_upload else None

    def stop_refusing(self):
        self.rule = lambda request: None


class _Handler(BaseHTTPRequestHandler):
    def _answer(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        own = self.server.rule(Request(self.path, body, is_upload=self.command == "PUT"))
        status, content = (own[0], own[1].encode()) if own else self._pass_on(body)
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    def _pass_on(self, body):
        connection = http.client.HTTPConnection("127.0.0.1", self.server.mlflow_port)
        try:
            connection.request(self.command, self.path, body, dict(self.headers))
            response = connection.getresponse()
            return response.status, response.read()
        except (OSError, http.client.HTTPException):
            return AWAY[0], AWAY[1].encode()
        finally:
            connection.close()

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _answer

    def log_message(self, *unused):
        pass
