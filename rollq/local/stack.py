"""The processes that `rollq run`, `rollq up` and `rollq ui` start on this machine."""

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
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from rollq.local.console import say
from rollq.local.placement import Place
from rollq.pipeline.system.processes import PYTHON, kill_tree, spawn
from rollq.schemas.errors import InputError, RollqError
from rollq.workers.settings import Settings

UI_PORT = 5000
MAX_SOCKET_FOLDER = 90
# Workers that die in a unit fail the job first. This stops one that cannot even start.
MAX_DEATHS_IN_A_STEP = 20


@dataclass
class _Service:
    command: Sequence[str]
    environment: Mapping[str, str]
    log: Path
    process: subprocess.Popen[bytes] | None = None
    deaths: int = 0

    def start(self) -> None:
        with self.log.open("ab") as log:
            self.process = spawn(
                self.command,
                # MLflow passes a SIGTERM on to its own child, which a SIGKILL would orphan.
                on_parent_death=signal.SIGTERM if self.log.stem == "mlflow" else signal.SIGKILL,
                env={**os.environ, **self.environment},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # Ctrl-C then reaches only the parent, which stops them in order.
                start_new_session=True,
            )

    def is_dead(self) -> bool:
        return self.process is not None and self.process.poll() is not None

    def stop(self) -> None:
        if self.process:
            if self.log.stem == "redis":
                self.process.terminate()  # It then flushes its file.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self.process.wait(5)
            kill_tree(self.process)
            self.process = None

    def failure(self) -> RollqError:
        last_line = self.log.read_text(errors="replace").strip().rpartition("\n")[2]
        return RollqError(f"{self.log.stem} stopped: {last_line} Its log is {self.log}.")


def find_redis_server() -> str | None:
    # `make install` puts one beside Python, which is not on PATH unless the venv is active.
    path = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
    return shutil.which("redis-server", path=path) or shutil.which("valkey-server", path=path)


class Stack(contextlib.ExitStack):
    """Whatever it started is gone when its `with` block ends."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings
        self._services: dict[str, _Service] = {}

    def start_redis(self, program: str, logs: str, data: Path | None = None) -> str:
        """A Redis that only this user can reach: on a socket in a private folder, with no port."""
        folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="rollq-")))
        # The same path at every start if it fits, so that other workers find it again.
        path = (
            data if data and len(os.fsencode(data)) < MAX_SOCKET_FOLDER else folder
        ) / "redis.sock"
        options = ["--port", "0", "--unixsocket", str(path), "--save", "", "--appendonly", "yes"]
        service = self._start(f"{logs}/redis", [program, *options, "--dir", str(data or folder)])
        while not _accepts(socket.AF_UNIX, str(path)):
            if service.is_dead():
                raise service.failure()
            time.sleep(0.02)
        return f"unix://{path}"

    def start_workers(
        self, redis_url: str, places: Sequence[Place], threads: int | None, logs: str
    ) -> None:
        settings = {"ROLLQ_REDIS_URL": redis_url, "ROLLQ_STORE": self._settings.store_url}
        if placed := [place for place in places if place.gpus]:
            say(f"workers: {'; '.join(map(str, placed))}")
            # Processes that each take every core slow each other down.
            threads = threads or max(1, (os.cpu_count() or 1) // len(placed))
        for place in places:
            options = ["--stages", place.stages, "--ranks", str(place.ranks)]
            options += ["--threads", str(threads)] if threads else []
            devices = {"CUDA_VISIBLE_DEVICES": ",".join(place.gpus)} if place.gpus else {}
            command = [*PYTHON, "-m", "rollq", "worker", "start", *options]
            self._start(f"{logs}/worker-{place.name}", command, settings | devices)

    def stop_workers(self, gracefully: bool = False) -> None:
        workers = [service for name, service in self._services.items() if "/worker-" in name]
        processes = [worker.process for worker in workers if worker.process and gracefully]
        for process in processes:
            process.terminate()
        for process in processes:
            process.wait()
        for worker in workers:
            worker.stop()

    def start_ui(self, port: int | None = None) -> str:
        """Returns its address at once. `ui_is_up` says when it answers."""
        self._ui_port = _free_port(port, may_take_usual=not port and self._reserve_usual_port())
        self._start(
            "mlflow", [*PYTHON, "-m", "rollq.workers.tracking.mlflow_server", str(self._ui_port)]
        )
        return f"http://127.0.0.1:{self._ui_port}"

    def ui_is_up(self) -> bool:
        if (service := self._services["mlflow"]).is_dead():
            raise service.failure()
        return _accepts(socket.AF_INET, ("127.0.0.1", self._ui_port))

    def restart_dead(self, made_progress: bool) -> None:
        for name, service in self._services.items():
            service.deaths = 0 if made_progress else service.deaths
            if name != "mlflow" and service.is_dead():
                service.deaths += 1
                if service.deaths > MAX_DEATHS_IN_A_STEP:
                    raise service.failure()
                service.start()

    def _reserve_usual_port(self) -> bool:
        """MLflow takes seconds to bind it, in which another `rollq run` would find it free too."""
        with contextlib.suppress(OSError):
            lock = Path(tempfile.gettempdir(), f"rollq-port-{UI_PORT}-{os.getuid()}.lock")
            self.enter_context(FileLock(lock, timeout=0))
            return True
        return False

    def _start(
        self, name: str, command: Sequence[str], environment: Mapping[str, str] | None = None
    ) -> _Service:
        log = self._settings.home / "logs" / f"{name}.log"
        try:
            log.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"ROLLQ_HOME: {error}. Set it to a folder that you can write."
            ) from None
        service = self._services[name] = _Service(command, environment or {}, log)
        self.callback(service.stop)
        service.start()
        return service


def _accepts(family: socket.AddressFamily, address: str | tuple[str, int]) -> bool:
    with socket.socket(family) as probe:
        return probe.connect_ex(address) == 0


def _free_port(wanted: int | None, may_take_usual: bool) -> int:
    for port in [wanted] if wanted else [*[UI_PORT] * may_take_usual, 0]:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)) as server:
            return int(server.getsockname()[1])
    raise InputError(f"port {wanted} is in use. Choose another with --port.")
