"""The rank processes of one group on this node, and the rendezvous that they meet at."""

import datetime
import json
import os
import socket
from pathlib import Path

import torch
from torch.distributed import PrefixStore, Store, TCPStore

from rollq.pipeline.system.processes import PYTHON, kill_tree, spawn
from rollq.pipeline.training.ranks.nodes import ERROR, Assignment, Nodes
from rollq.schemas.errors import InputError

CONNECT_TIMEOUT = datetime.timedelta(seconds=10)


def listen(nodes: Nodes) -> TCPStore:
    """On that address alone: by itself torch would listen on all."""
    host, port = nodes.address
    try:
        family = socket.getaddrinfo(host, port)[0][0]
        server = socket.create_server((host, port), family=family)
    except OSError as error:
        raise InputError(
            f"--leader: cannot listen at {nodes.leader}: {error}. Name this machine, and a free "
            "port."
        ) from None
    return TCPStore(
        host,
        server.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=server.detach(),
    )


def connect(host: str, port: int) -> TCPStore:
    return TCPStore(host, port, timeout=CONNECT_TIMEOUT)


def check_devices(nodes: Nodes) -> None:
    if 0 < (gpus := torch.cuda.device_count()) < nodes.ranks:
        raise InputError(
            f"--ranks: each needs a GPU of its own, and this worker sees {gpus}. Lower it, or "
            "change CUDA_VISIBLE_DEVICES."
        )


def record_failure(store: Store, kind: str, message: str, tokens: int = 0) -> None:
    """The first failure counts, as it makes the other ranks fail too."""
    store.compare_set(ERROR, "", json.dumps({"kind": kind, "message": message, "tokens": tokens}))


class LocalRanks:
    def __init__(self, rendezvous: TCPStore, group: Assignment, node: int, inputs: Path) -> None:
        self.store = PrefixStore(group.id, rendezvous)
        self._first = node * group.ranks
        threads = max(1, torch.get_num_threads() // group.ranks)
        # The order of a set of strings must not differ from one rank to the next.
        environment = {**os.environ, "OMP_NUM_THREADS": str(threads), "PYTHONHASHSEED": "0"}
        if group.nodes == 1 and (loopback := _loopback_interface()):
            environment = {
                "GLOO_SOCKET_IFNAME": loopback,
                "NCCL_SOCKET_IFNAME": loopback,
            } | environment
        command = [
            *PYTHON,
            "-m",
            "rollq.pipeline.training.ranks",
            rendezvous.host,
            str(rendezvous.port),
        ]
        self._processes = [
            spawn(
                [*command, group.id, str(rank), str(inputs)],
                env=environment,
                stdout=2,
                # Ctrl-C is for their worker to act on.
                start_new_session=True,
            )
            for rank in range(self._first, self._first + group.ranks)
        ]

    def record_deaths(self) -> None:
        for rank, process in enumerate(self._processes, self._first):
            if (status := process.poll()) is not None:
                advice = "If it was killed for memory, lower train.micro_batch_tokens."
                record_failure(
                    self.store, "raised", f"rank {rank} died (status {status}). {advice}"
                )

    def close(self) -> None:
        for process in self._processes:
            kill_tree(process)


def _loopback_interface() -> str | None:
    return next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)
