"""`spawn` with real processes: a child is as Popen would start it, and dies with its parent."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from subprocess import PIPE

import psutil
import pytest

from rollq.pipeline.system.processes import LAUNCHER, PYTHON, kill_tree, spawn
from tests.processes.services import all_gone, running, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the signal")

PARENT = """
import sys, time
from rollq.pipeline.system.processes import spawn
print(spawn(sys.argv[1:]).pid, flush=True)
time.sleep(600)
"""


def output_of(start, command, **options):
    with start(command, stdout=PIPE, **options) as process:
        return process.stdout.read()


@pytest.mark.parametrize("command", [["sleep", "600"], ["sh", "-c", "exec sleep 600"]])
def test_a_child_dies_with_a_parent_that_is_killed(command):
    with running([*PYTHON, "-c", PARENT, *command], stdout=PIPE) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        wait_until(lambda: child.cmdline() == ["sleep", "600"])
        parent.kill()
        wait_until(lambda: all_gone([child]))


@pytest.mark.parametrize("chosen", [signal.SIGKILL, signal.SIGTERM])
def test_a_child_gets_the_chosen_signal_when_its_thread_ends(chosen):
    with ThreadPoolExecutor(1) as thread:
        child = thread.submit(spawn, ["sleep", "600"], chosen).result()
    assert child.wait(60) == -chosen


def test_the_program_never_starts_if_the_parent_has_died_already():
    not_its_parent = os.getppid()
    arguments = [str(not_its_parent), str(int(signal.SIGTERM)), "2", "echo", "started"]
    result = subprocess.run([*LAUNCHER, *arguments], capture_output=True)
    assert (result.returncode, result.stdout) == (-signal.SIGTERM, b"")


def test_the_process_is_the_program_itself():
    command = ["sh", "-c", "echo $$; read line; exit 7", "", "-I", "caf\udce9"]
    with spawn(command, stdin=PIPE, stdout=PIPE) as process:
        assert int(process.stdout.readline()) == process.pid
        assert psutil.Process(process.pid).cmdline() == process.args == command
    assert process.returncode == 7


@pytest.mark.parametrize("locale", [{}, {"LC_CTYPE": "C"}, {"LANG": "C.UTF-8"}])
def test_the_environment_is_the_one_given(locale):
    environment = {"PYTHONHOME": "/nowhere", "ODD": "a=b\n\udce9", "EMPTY": "", **locale}
    expected = output_of(subprocess.Popen, ["env"], env=environment)
    assert output_of(spawn, ["env"], env=environment) == expected


def test_signals_are_ignored_and_blocked_as_with_popen():
    command = ["grep", "-E", "^Sig(Ign|Blk)", "/proc/self/status"]
    assert output_of(spawn, command) == output_of(subprocess.Popen, command)


def test_only_the_descriptors_that_are_passed_are_inherited(tmp_path):
    command = ["ls", "/proc/self/fd"]
    with (tmp_path / "passed").open("w") as file:
        expected = output_of(subprocess.Popen, command, pass_fds=[file.fileno()])
        assert output_of(spawn, command, pass_fds=[file.fileno()]) == expected


def test_a_program_that_cannot_start_raises_and_leaves_no_child(tmp_path):
    before = set(psutil.Process().children())
    with pytest.raises(FileNotFoundError, match="No such file or directory: 'no-such-program'"):
        spawn(["no-such-program"], env={"PATH": str(tmp_path)})
    (tmp_path / "text").touch()
    with pytest.raises(PermissionError, match="text"):
        spawn([str(tmp_path / "text")])
    assert set(psutil.Process().children()) <= before


def test_killing_a_tree_kills_the_grandchildren():
    with spawn(["sh", "-c", "sleep 600 & echo $!; wait"], stdout=PIPE) as child:
        grandchild = psutil.Process(int(child.stdout.readline()))
        kill_tree(child)
    wait_until(lambda: all_gone([grandchild]))
