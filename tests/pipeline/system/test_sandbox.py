"""What a sandboxed program can reach and use. Each program here ends even with no limit."""

import os
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from pydantic import ValidationError
from transformers.utils import get_json_schema

from rollq.pipeline.system.sandbox import availability, bubblewrap, fusion
from rollq.pipeline.system.sandbox.errors import SandboxFailure
from rollq.pipeline.system.sandbox.program import Program
from rollq.pipeline.system.sandbox.python_tool import python_tool
from rollq.pipeline.system.sandbox.runner import READY
from rollq.pipeline.system.sandbox.sandbox import Sandbox
from rollq.pipeline.system.sandbox.slots import Slots
from rollq.schemas.errors import ServiceAway
from rollq.schemas.sections.sandbox import SandboxConfig
from tests.pipeline.system import fusion_server
from tests.processes.ports import free_port
from tests.processes.scripted_server import scripted_server
from tests.processes.services import all_gone, wait_until

SPINS = "import time\nwhile time.process_time() < 5: pass"
COUNTS_ITS_CHILDREN = """
import os, time
started = 0
try:
    while started < 40:
        if os.fork() == 0:
            time.sleep(5)
            os._exit(0)
        started += 1
finally:
    print(started)
"""


def run(code, stdin="", **settings):
    return Sandbox(SandboxConfig(**settings)).run(Program(textwrap.dedent(code), stdin))


def sandboxed_processes(parent):
    return [one for one in parent.children(recursive=True) if one.name() == "marked"]


def marked(code):
    """A program that can be told from outside by its name."""
    return f"import ctypes\nctypes.CDLL(None).prctl(15, b'marked')\n{textwrap.dedent(code)}"


@pytest.mark.parametrize("kind", ["bubblewrap", "none"])
def test_a_program_has_its_input_its_output_and_its_status(kind):
    code = """
        import os, sys
        text = open("/dev/stdin").read()
        open("/dev/stdout", "w").write(f"{text[-2:]} {os.fstat(0).st_size} {os.getcwd()}")
        sys.exit("bad")
    """
    result = run(code, "x" * 200_000 + "é", type=kind)
    assert (result.stdout, result.stderr, result.status) == ("xé 200002 /tmp/program", "bad\n", 1)


@pytest.mark.parametrize(("kind", "is_open"), [("bubblewrap", False), ("none", True)])
def test_only_without_a_sandbox_are_a_listener_and_a_file_in_reach(
    kind, is_open, tmp_path, monkeypatch
):
    monkeypatch.setenv("SET_BY_THE_TEST", "1")
    secret = tmp_path / "secret"
    secret.write_text("1")
    name = f"\0rollq-test-{os.getpid()}"
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(socket.AF_UNIX) as unix:
        unix.bind(name)
        unix.listen()
        code = f"""
            import os, socket
            print(socket.socket().connect_ex({tcp.getsockname()}) == 0)
            print(socket.socket(socket.AF_UNIX).connect_ex({name!r}) == 0)
            print(os.path.exists({str(secret)!r}))
            print(os.path.exists({__file__!r}))
            print(os.path.exists("/proc/{os.getpid()}"))
            print("SET_BY_THE_TEST" in os.environ)
        """
        assert run(code, type=kind).stdout.split() == [str(is_open)] * 5 + ["False"]


def test_a_program_can_write_only_to_a_folder_that_no_other_sees():
    code = """
        import os, sys
        folders = ["/", "/dev", "/usr/lib", *sys.path[1:], "/tmp"]
        print([one for one in folders if os.access(one, os.W_OK)], os.path.exists("left"))
        open("left", "w")
    """
    assert [run(code).stdout for _ in range(2)] == ["['/tmp'] False\n"] * 2


def test_the_calls_that_would_get_around_the_memory_limit_are_denied():
    code = """
        import ctypes, mmap
        libc = ctypes.CDLL(None)
        print(libc.memfd_create(b"a", 0), libc.unshare(0x10000000), libc.shmget(0, 4096, 0o600))
        mmap.mmap(-1, 4096)
    """
    result = run(code)
    assert result.stdout == "-1 -1 -1\n"
    assert result.stderr.endswith("Function not implemented\n")


def test_usual_libraries_threads_and_pools_work():
    code = """
        import multiprocessing, numpy, threading
        threading.stack_size(2**27)
        threading.Thread(target=print, args=[numpy.ones(3).sum()]).start()
        multiprocessing.Pool(2).map(abs, [1, 2])
    """
    result = run(code)
    assert (result.stdout, result.status) == ("3.0\n", 0)


@pytest.mark.parametrize(
    ("code", "settings", "limit"),
    [
        (SPINS, {"timeout_seconds": 0.1}, "time"),
        (SPINS, {"timeout_seconds": 0.1, "type": "none"}, "time"),
        (f"import signal\nsignal.setitimer(2, 0)\n{SPINS}", {"timeout_seconds": 0.1}, "time"),
        ("import time\ntime.sleep(5)", {"timeout_seconds": 0.1}, "time"),
        ("for _ in range(3000): print('x' * 1000)", {"output_mb": 1}, "output"),
        (
            "import os, time\nos.fork(), os.fork()\nheld = b'x' * 30 * 2**20\ntime.sleep(5)",
            {"memory_mb": 100},
            "memory",
        ),
        (
            "import os, time\nfor name in range(11_000): os.mkdir(str(name))\ntime.sleep(5)",
            {},
            "files",
        ),
    ],
)
def test_a_program_is_stopped_at_a_limit(code, settings, limit):
    assert run(code, **settings).limit == limit


def test_the_size_of_all_files_together_is_limited():
    code = "for name in 'abc':\n    open(name, 'w').write('x' * 400_000)\n    print(name)"
    result = run(code, files_mb=1)
    assert result.stdout == "a\nb\n"
    assert "No space left" in result.stderr


def test_each_program_has_its_own_number_of_processes_even_under_root():
    with ThreadPoolExecutor(3) as threads:
        results = threads.map(lambda _: run(COUNTS_ITS_CHILDREN, max_processes=5), range(3))
        assert [result.stdout for result in results] == ["4\n"] * 3


@pytest.mark.skipif(os.getuid() != 0, reason="the other tests already run as an ordinary user")
def test_the_number_of_processes_is_the_same_under_another_user(tmp_path):
    script = f"""
import os
from rollq.pipeline.system.sandbox.bubblewrap import *
from rollq.pipeline.system.sandbox.interpreter import EXECUTABLE
bwrap = find_bwrap()
os.setgid(54321), os.setuid(54321)
if os.access(bwrap, os.X_OK) and os.access(EXECUTABLE, os.X_OK):
    program = Program({COUNTS_ITS_CHILDREN!r})
    print(run_in_bubblewrap(program, SandboxConfig(max_processes=5)).stdout, end="")
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    if not printed:
        pytest.skip("only root can reach this Python")
    assert printed == "4\n"


def test_time_in_which_a_program_gets_no_core_does_not_count():
    core = min(os.sched_getaffinity(0))
    code = f"""
        import os, time
        os.sched_setaffinity(0, [{core}])
        while time.process_time() < 0.15: pass
    """
    # They share one core, so that together they take over twice the limit.
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda _: run(code, timeout_seconds=0.5), range(8)))
    assert {(result.limit, result.status) for result in results} == {(None, 0)}


def test_a_process_that_leaves_its_session_ends_with_its_program():
    code = marked("import os, time\nif os.fork() == 0: os.setsid()\ntime.sleep(20)")
    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(run, code, timeout_seconds=30)
        wait_until(lambda: len(sandboxed_processes(psutil.Process())) == 2)
        first, second = sorted(sandboxed_processes(psutil.Process()), key=lambda one: one.pid)
        (first if second.ppid() == first.pid else second).kill()
        assert (running.result().status, running.result().limit) == (137, None)
    wait_until(lambda: all_gone([first, second]), 10)


def test_a_sandbox_that_is_killed_from_outside_is_a_failure_and_takes_its_program_along():
    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(run, marked("import time\ntime.sleep(20)"), timeout_seconds=30)
        [program] = wait_until(lambda: sandboxed_processes(psutil.Process()))
        program.parent().parent().kill()
        with pytest.raises(SandboxFailure, match="bubblewrap was killed"):
            running.result()
    wait_until(lambda: all_gone([program]), 10)


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_slots_are_shared_by_threads_and_forks_and_a_killed_holder_gives_its_own_back():
    slots = Slots(2)
    has_taken, says_taken = os.pipe()
    pid = os.fork()
    if pid == 0:
        with slots.one():
            os.write(says_taken, b"1")
            time.sleep(60)
        os._exit(0)
    os.read(has_taken, 1)
    entered = threading.Event()

    def enter():
        with slots.one():
            entered.set()

    with slots.one():
        threading.Thread(target=enter, daemon=True).start()
        was_kept_out = not entered.wait(0.1)
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        assert was_kept_out
        assert entered.wait(60)


@pytest.mark.parametrize(
    ("script", "problem"),
    [
        (None, "is not installed. Run `make install`"),
        ("echo 'bwrap: Unknown option --size' >&2", "is too old"),
        ("echo 'bwrap: No permissions to create new namespace' >&2", "namespace). Let this user"),
    ],
)
def test_a_missing_or_broken_bubblewrap_is_a_failure_with_its_fix(
    tmp_path, monkeypatch, script, problem
):
    assert availability.bubblewrap_problem() is None
    bwrap = tmp_path / "bwrap"
    bwrap.write_text(f"#!/bin/sh\n{script}\nexit 1")
    bwrap.chmod(0o755)
    for module in (availability, bubblewrap):
        monkeypatch.setattr(module, "find_bwrap", lambda: script and str(bwrap))
    assert problem in availability.bubblewrap_problem()
    with pytest.raises(SandboxFailure):
        python_tool(SandboxConfig())("1")


@pytest.mark.parametrize(
    ("code", "shown"),
    [
        ("print(1)\n2 + 3", "1\n5"),
        ("x = 1", "The program printed nothing."),
        ("raise SystemExit(3)", "The program ended with status 3."),
        ("object()", "<object object at 0x...>"),
        ("import json\njson", "<module 'json' from '<python>/json/__init__.py'>"),
        ("print('a' * 2**24)", "The program was stopped at the output limit of 8 MB."),
        (
            "import json\njson.loads('')",
            'Traceback (most recent call last):\n  File "main.py", line 2, in <module>\n'
            "    json.loads('')\n"
            "json.decoder.JSONDecodeError: Expecting value: line 1 column 1 (char 0)",
        ),
    ],
    ids=range(7),
)
def test_what_the_tool_shows_the_model(code, shown):
    lines = python_tool(SandboxConfig())(code).split("\n")
    # Python's versions underline different parts.
    assert "\n".join(line for line in lines if line.strip(" ^~")) == shown


def test_the_tool_has_a_schema_and_says_the_same_each_time():
    tool = python_tool(SandboxConfig())
    schema = get_json_schema(tool)["function"]
    assert (schema["name"], schema["parameters"]["required"]) == ("python", ["code"])
    code = "import os, random\nhash('a'), random.random(), os.getpid(), os.getcwd()"
    assert tool(code) == tool(code)
    assert tool(code).endswith("'/tmp/program')")


def test_a_server_runs_programs_within_the_limits():
    with scripted_server(fusion_server.run_code) as server:
        sandbox = Sandbox(fusion_server.at(server.url))
        assert sandbox.run(Program("print(input() * 2)", "é")).stdout == "éé\n"
        assert sandbox.run(Program(SPINS), seconds=0.1).limit == "time"
        assert sandbox.run(Program("bytes(2**32)")).stderr.endswith("MemoryError\n")
    assert {request.path for request in server.requests} == {"/run_code"}


def test_a_server_is_asked_again_and_its_time_out_is_the_programs(monkeypatch):
    monkeypatch.setattr(fusion, "SECONDS_BEFORE_RETRIES", (0,))
    replies = iter([(500, b"", {}), fusion_server.reply("TimeLimitExceeded", stdout=READY)])
    with scripted_server(lambda request: next(replies)) as server:
        assert Sandbox(fusion_server.at(server.url + "/run_code")).run(Program("")).limit == "time"


@pytest.mark.parametrize(
    ("reply", "error", "message"),
    [
        (None, ServiceAway, "is away .*Start it"),
        ((503, b"", {}), ServiceAway, "HTTP 503"),
        ((404, b"", {}), SandboxFailure, "HTTP 404.*sandbox.url"),
        ({"status": "SandboxError", "message": "no cgroup"}, SandboxFailure, "no cgroup"),
        ({"hello": 1}, SandboxFailure, "not SandboxFusion's"),
        (fusion_server.reply("Finished", 127, stderr="no python"), SandboxFailure, "no python"),
    ],
)
def test_a_servers_failure_is_never_the_programs(monkeypatch, reply, error, message):
    monkeypatch.setattr(fusion, "SECONDS_BEFORE_RETRIES", ())
    with scripted_server(lambda request: reply) as server:
        url = server.url if reply else f"http://127.0.0.1:{free_port()}"
        with pytest.raises(error, match=message):
            Sandbox(fusion_server.at(url)).run(Program(""))


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        ({"type": "sandbox_fusion"}, "Add url"),
        ({"url": "http://127.0.0.1:1"}, "set type: sandbox_fusion"),
        ({"type": "sandbox_fusion", "url": "127.0.0.1:1"}, "http://HOST:PORT"),
        ({"type": "sandbox_fusion", "url": "http://a:b@127.0.0.1:1"}, "Remove the password"),
    ],
)
def test_a_url_goes_with_a_server_and_nothing_else(settings, fix):
    with pytest.raises(ValidationError, match=fix):
        SandboxConfig(**settings)
