"""The base of the tests' own HTTP servers."""

import socket
import threading
from http.server import ThreadingHTTPServer


class LoopbackServer(ThreadingHTTPServer):
    """Serves at `url`, from a thread, during a `with` block."""

    # With Python's 5, a burst of clients cannot connect while the thread waits for a core.
    request_queue_size = socket.SOMAXCONN

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *unused):
        self.shutdown()
        self.server_close()
