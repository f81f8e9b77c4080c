"""The tests' own ports and servers hold up on a busy machine."""

import contextlib
import socket
import subprocess
import sys
from http.server import BaseHTTPRequestHandler
from pathlib import Path

from tests.processes import ports
from tests.processes.loopback_server import LoopbackServer
from tests.processes.ports import free_port


def test_clients_can_connect_to_a_server_that_has_yet_to_accept_any():
    server = LoopbackServer(BaseHTTPRequestHandler)
    with contextlib.ExitStack() as stack:
        stack.callback(server.server_close)
        for _ in range(64):
            client = stack.enter_context(socket.create_connection(server.server_address, 10))
            assert client.getpeername() == server.server_address


def test_no_port_is_given_twice_even_to_another_process():
    ours = {free_port(), free_port()}
    program = "from tests.processes.ports import free_port; print(free_port())"
    theirs = subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parents[2])
    assert len(ours | {int(theirs)}) == 3


def test_a_port_that_another_program_has_is_passed_over(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        _, port = taken.getsockname()
        monkeypatch.setattr(ports, "PORTS", [port, *ports.PORTS])
        assert free_port() != port
