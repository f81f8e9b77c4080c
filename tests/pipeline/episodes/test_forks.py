"""Code that was written for one process, in episodes that each have a fork."""

from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest

from rollq.schemas.errors import InputError
from tests.drivers import gather
from tests.pipeline.episodes.rig import Played, call, episode_job, in_turn
from tests.processes.loopback_server import LoopbackServer

LIBRARY = '''
import os, pathlib, tempfile, time, httpx, torch

torch.set_num_threads(2)
INDEX = torch.ones(1000, 300).tanh()
SHELF = open(FOLDER / "shelf", "rb", buffering=0)
LOG = open(FOLDER / "log", "w", buffering=1)
CLIENT = httpx.Client(base_url=URL)
CLIENT.get("/warm")

class Library:
    def __init__(self):
        self.desk = tempfile.mkdtemp()
        self.cycle = self.look_up

    def __del__(self):
        LOG.write(f"{self.desk}\\n")

    def reset(self, place):
        self.place = place

    def look_up(self, numbers: list[int]) -> str:
        """Looks things up.

        Args:
            numbers: Some.
        """
        numbers.sort()
        SHELF.seek(self.place)
        # Until every episode has sought its place.
        (FOLDER / "seeking" / str(os.getpid())).touch()
        while len(list((FOLDER / "seeking").iterdir())) < 4:
            time.sleep(0.01)
        port = CLIENT.get("/").text
        return f"{SHELF.read(1).decode()} {len(INDEX.tanh())} {port}"
'''


class PortTeller(BaseHTTPRequestHandler):
    """Keeps each connection open, and answers with its client's port."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        port = str(self.client_address[1]).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(port)))
        self.end_headers()
        self.wfile.write(port)


@pytest.fixture
def url():
    with LoopbackServer(PortTeller) as server:
        yield server.url


def test_episodes_share_nothing_that_an_import_opened_and_leave_nothing(tmp_path, caller, url):
    (tmp_path / "shelf").write_text("ab")
    (tmp_path / "seeking").mkdir()
    code = f"import pathlib\nFOLDER, URL = pathlib.Path('{tmp_path}'), '{url}'{LIBRARY}"
    rows = [{"prompt": "Look.", "place": place} for place in (0, 1)]
    environment = {"class": "rewards.py:Library"}
    job = episode_job(tmp_path, caller, code, rows, environment, rewards=[{"type": "length"}])
    script = in_turn(call("look_up", numbers=[3, 1, 2]), "Done")
    played = Played(job, script, "train.prompts_per_step=2", "data.shuffle=false")
    results = [rollout["messages"][2]["content"].split() for rollout in played.rollouts]
    letters, sizes, ports = zip(*results, strict=True)
    desks = (tmp_path / "log").read_text().split()

    assert (letters, sizes, len(set(ports))) == (tuple("aabb"), ("1000",) * 4, 4)
    assert "leaves a connection behind" in played.report.warnings["environment_left_open"]
    assert played.first["later_segments"] == []
    assert "[3, 1, 2]" in played.engine.prompts[-1]
    assert len(set(desks)) == 4
    assert not any(Path(desk).exists() for desk in desks)


def test_code_that_starts_cuda_when_it_is_imported_is_refused(tmp_path, caller):
    code = """
        import sys, types
        cuda = types.SimpleNamespace(is_initialized=lambda: True)
        sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)
    """
    with pytest.raises(InputError, match="puts something on a GPU"):
        gather(episode_job(tmp_path, caller, code, rewards=[{"type": "length"}]))
