"""Starts and stops the processes of `rollq run`, `rollq up` and `rollq ui` on this machine."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from rollq.api.results.served_ui import announcing_ui, ui_address
from rollq.local.console import say
from rollq.local.log_files import ROTATION_SECONDS, last_line, rotate
from rollq.local.placement import Place
from rollq.pipeline.system.processes import PYTHON, kill_tree, spawn
from rollq.schemas.errors import InputError, RollqError
from rollq.workers.background import Repeating
from rollq.workers.settings import Settings
from rollq.workers.store.scratch import scratch_folder

UI_PORT = 5000
# Asks the system for a port that is free.
ANY_PORT = 0
# In bytes. The whole path of a Unix socket is limited to little over 100.
MAX_SOCKET_FOLDER = 90
REDIS_FLUSH_SECONDS = 5
# Workers that die in a unit fail the job first. This stops one that cannot even start.
MAX_DEATHS = 20


@dataclass
class _Service:
    """A process of the stack, with how it is started and stopped."""

    name: str
    command: Sequence[str]
    log_folder: Path
    # Added to the environment of this process.
    environment: Mapping[str, str] = field(default_factory=dict)
    restarts_when_dead: bool = True
    # What it gets if this process is killed.
    on_parent_death: signal.Signals = signal.SIGKILL
    # How long it has after a SIGTERM before it is killed. With 0 it is killed at once.
    seconds_to_stop: float = 0
    process: subprocess.Popen[bytes] | None = None
    deaths: int = 0

    @property
    def log(self) -> Path:
        return self.log_folder / f"{self.name}.log"

    def start(self) -> None:
        with self.log.open("ab") as log:
            self.process = spawn(
                self.command,
                on_parent_death=self.on_parent_death,
                env={**os.environ, **self.environment},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # Ctrl-C then reaches only the parent, which stops them in order.
                start_new_session=True,
            )

    def is_dead(self) -> bool:
        """Says whether the process has ended without being stopped."""
        return self.process is not None and self.process.poll() is not None

    def stop(self) -> None:
        if self.process is None:
            return
        if self.seconds_to_stop:
            self.process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(self.seconds_to_stop)
        kill_tree(self.process)
        self.process = None

    def failure(self) -> RollqError:
        """Makes the error that says that the process stopped, with the last line of its log."""
        return RollqError(f"{self.name} stopped: {last_line(self.log)} Its log is {self.log}.")

    def cause_of_death(self) -> str:
        assert self.process
        status = self.process.returncode
        if status < 0:
            return f"was killed by signal {-status}"
        return f"exited with status {status}"


def unwritable_home(error: OSError) -> InputError:
    return InputError(f"ROLLQ_HOME: {error}. Set it to a folder that you can write.")


def find_redis_server() -> str | None:
    """Returns the path of redis-server or valkey-server, if either is installed."""
    # `make install` puts one beside Python, which is not on PATH unless the venv is active.
    path = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
    return shutil.which("redis-server", path=path) or shutil.which("valkey-server", path=path)


class Stack(contextlib.ExitStack):
    """Redis, workers and the MLflow UI on this machine, all gone when its `with` block ends.

    Where a method takes `logs`, that names a folder within the logs in ROLLQ_HOME.
    """

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings
        self._all_logs = settings.home / "logs"
        self._services: list[_Service] = []
        self._workers: list[_Service] = []
        self._ui: _Service | None = None
        self._ui_port = 0

    def start_redis(self, program: str, logs: str, data: Path | None = None) -> str:
        """Starts a Redis, and returns its URL once it answers. It keeps its file in `data`.

        Only this user can reach it: it has a socket in a private folder, and no port.
        """
        # The same path at every start if it fits, so that other workers find it again.
        if data and len(os.fsencode(data)) < MAX_SOCKET_FOLDER:
            socket_path = str(data / "redis.sock")
        else:
            short_folder = self.enter_context(tempfile.TemporaryDirectory(prefix="rollq-"))
            socket_path = str(Path(short_folder, "redis.sock"))
        data = data or self.enter_context(scratch_folder())
        listening = ["--port", "0", "--unixsocket", socket_path]
        saving = ["--save", "", "--appendonly", "yes", "--dir", str(data)]
        redis = _Service(
            "redis",
            [program, *listening, *saving],
            self._all_logs / logs,
            seconds_to_stop=REDIS_FLUSH_SECONDS,
        )
        self._start(redis)
        while not is_redis_ready(socket_path):
            if redis.is_dead():
                raise redis.failure()
            time.sleep(0.02)
        return f"unix://{socket_path}"

    def start_workers(
        self, redis_url: str, places: Sequence[Place], threads: int | None, logs: str
    ) -> None:
        """Starts a worker for each place, with that many threads each if `threads` is given."""
        on_gpus = [place for place in places if place.gpus]
        if on_gpus:
            say(f"workers: {'; '.join(map(str, on_gpus))}")
            # Processes that each take every core slow each other down.
            threads = threads or max(1, (os.cpu_count() or 1) // len(on_gpus))
        for place in places:
            options = ["--stages", place.stages, "--ranks", str(place.ranks)]
            if threads:
                options += ["--threads", str(threads)]
            environment = {"ROLLQ_REDIS_URL": redis_url, "ROLLQ_STORE": self._settings.store_url}
            if place.gpus:
                environment["CUDA_VISIBLE_DEVICES"] = ",".join(place.gpus)
            command = [*PYTHON, "-m", "rollq", "worker", "start", *options]
            worker = _Service(f"worker-{place.name}", command, self._all_logs / logs, environment)
            self._workers.append(worker)
            self._start(worker)

    def stop_workers(self, *, gracefully: bool = False) -> None:
        """Kills the workers, or with `gracefully` waits for them to hand their jobs back."""
        if gracefully:
            processes = [worker.process for worker in self._workers if worker.process]
            for process in processes:
                process.terminate()
            for process in processes:
                process.wait()
        for worker in self._workers:
            worker.stop()

    def start_ui(self, port: int | None = None) -> str:
        """Starts MLflow's UI, and returns its address at once. `ui_is_up` says when it answers."""
        self._ui_port = self._choose_ui_port(port)
        self._ui = _Service(
            "mlflow",
            [*PYTHON, "-m", "rollq.workers.tracking.mlflow_server", str(self._ui_port)],
            self._all_logs,
            restarts_when_dead=False,
            # MLflow passes a SIGTERM on to its own child, which a SIGKILL would orphan.
            on_parent_death=signal.SIGTERM,
        )
        self._start(self._ui)
        assert self._ui.process
        self.enter_context(announcing_ui(self._settings, self._ui_port, self._ui.process.pid))
        return ui_address(self._ui_port)

    def ui_is_up(self) -> bool:
        """Says whether the UI that was started answers yet, and raises if it has stopped."""
        assert self._ui
        if self._ui.is_dead():
            raise self._ui.failure()
        return _accepts(self._ui_port)

    def restart_dead(self) -> None:
        """Starts Redis or a worker again if it has died, and raises if it has died too often."""
        for service in self._services:
            if service.restarts_when_dead and service.is_dead():
                service.deaths += 1
                if service.deaths > MAX_DEATHS:
                    raise service.failure()
                death = f"{service.name} {service.cause_of_death()}"
                say(f"{death}, and is started again. Its log is {service.log}.", "yellow")
                service.start()

    def forget_deaths(self) -> None:
        """Counts deaths from zero again, for when the processes have shown that they can work."""
        for service in self._services:
            service.deaths = 0

    def _choose_ui_port(self, wanted: int | None) -> int:
        """Returns the wanted port, or with none wanted the usual one or else any that is free."""
        if wanted:
            candidates = [wanted]
        elif self._reserve_usual_port():
            candidates = [UI_PORT, ANY_PORT]
        else:
            candidates = [ANY_PORT]
        for candidate in candidates:
            with (
                contextlib.suppress(OSError),
                socket.create_server(("127.0.0.1", candidate)) as probe,
            ):
                _, port = probe.getsockname()
                return int(port)
        raise InputError(f"port {wanted} is in use. Choose another with --port.")

    def _reserve_usual_port(self) -> bool:
        """Takes the lock on the UI's usual port, and says whether it was free.

        MLflow takes seconds to bind the port, in which another `rollq run` would find it free too.
        """
        with contextlib.suppress(OSError):
            lock = Path(tempfile.gettempdir(), f"rollq-port-{UI_PORT}-{os.getuid()}.lock")
            self.enter_context(FileLock(lock, timeout=0))
            return True
        return False

    def _start(self, service: _Service) -> None:
        """Starts a service, which is stopped with the stack."""
        try:
            service.log_folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise unwritable_home(error) from None
        self._services.append(service)
        rotation = Repeating(lambda: rotate(service.log), ROTATION_SECONDS)
        self.callback(rotation.stop)
        self.callback(service.stop)
        service.start()


def is_redis_ready(socket_path: str) -> bool:
    """Says whether a Redis takes commands there. It accepts connections while it loads its file."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
        probe.connect(socket_path)
        probe.sendall(b"PING\r\n")
        reply = probe.recv(64)
        return bool(reply) and not reply.startswith(b"-LOADING")
    return False


def _accepts(port: int) -> bool:
    """Says whether a server on this machine accepts connections at that port."""
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
