"""An HTTP server on loopback whose replies a test decides."""

import contextlib
import json
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

from tests.processes.loopback_server import LoopbackServer


@contextlib.contextmanager
def scripted_server(answer):
    """`answer` takes the request's JSON, and gives a reply or (status, reply, headers)."""
    seen = SimpleNamespace(requests=[])

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            seen.requests.append(SimpleNamespace(path=self.path, headers=self.headers, body=body))
            reply = answer(body)
            status, reply, headers = reply if isinstance(reply, tuple) else (200, reply, {})
            content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                for name, value in (headers | {"Content-Length": len(content)}).items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(content)

        def log_message(self, *unused):
            pass

    with LoopbackServer(Handler) as server:
        seen.url = server.url
        yield seen


def completion(text, finish_reason="stop"):
    return {"choices": [{"message": {"content": text}, "finish_reason": finish_reason}]}
