"""The rank processes of one group on this node, and the rendezvous that they meet at."""

import datetime
import json
import os
import socket
from pathlib import Path

import torch
from torch.distributed import PrefixStore, Store, TCPStore

from rollq.pipeline.system.process_group import ProcessGroup
from rollq.pipeline.system.processes import PYTHON, spawn
from rollq.pipeline.training.ranks.nodes import ERROR, Assignment, Nodes
from rollq.schemas.errors import InputError

CONNECT_TIMEOUT = datetime.timedelta(seconds=10)


def listen(nodes: Nodes) -> TCPStore:
    """Opens the rendezvous at the leader's address, and at no other.

    It gets a socket made here, as by itself torch would listen on all addresses.
    """
    host, port = nodes.address
    try:
        family, *_ = socket.getaddrinfo(host, port)[0]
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
    """Refuses more ranks than this worker has GPUs, if it has any."""
    gpus = torch.cuda.device_count()
    if 0 < gpus < nodes.ranks:
        raise InputError(
            f"--ranks: each needs a GPU of its own, and this worker sees {gpus}. Lower it, or "
            "change CUDA_VISIBLE_DEVICES."
        )


def record_failure(store: Store, kind: str, message: str, tokens: int = 0) -> None:
    """Records a group's failure, unless it has one: the first makes the other ranks fail too.

    `kind` is "activations", "memory", "misuse", "away" (a node), "service" or "raised". `tokens`
    is the size of a micro-batch that did not fit in memory.
    """
    store.compare_set(ERROR, "", json.dumps({"kind": kind, "message": message, "tokens": tokens}))


class LocalRanks:
    """The processes of one group's ranks on this node, which start when it is made."""

    def __init__(self, rendezvous: TCPStore, group: Assignment, node: int, inputs: Path) -> None:
        self.store = PrefixStore(group.id, rendezvous)
        self._first_rank = node * group.ranks
        environment = _rank_environment(group)
        program = [*PYTHON, "-m", "rollq.pipeline.training.ranks"]
        address = [rendezvous.host, str(rendezvous.port)]
        self._processes: list[ProcessGroup] = []
        for rank in range(self._first_rank, self._first_rank + group.ranks):
            process = spawn(
                [*program, *address, group.id, str(rank), str(inputs)],
                env=environment,
                stdout=2,
                # Ctrl-C is for their worker to act on.
                start_new_session=True,
            )
            self._processes.append(ProcessGroup(process))

    def record_deaths(self) -> None:
        """Records it as the group's failure if any of these ranks has exited."""
        for rank, process in enumerate(self._processes, self._first_rank):
            status = process.leader.poll()
            if status is not None:
                advice = "If it was killed for memory, lower train.micro_batch_tokens."
                message = f"rank {rank} died (status {status}). {advice}"
                record_failure(self.store, "raised", message)

    def close(self) -> None:
        for process in self._processes:
            process.close()


def _rank_environment(group: Assignment) -> dict[str, str]:
    """Returns the environment of a rank, which gets its share of this process's threads."""
    threads = max(1, torch.get_num_threads() // group.ranks)
    # The order of a set of strings must not differ from one rank to the next.
    environment = {**os.environ, "OMP_NUM_THREADS": str(threads), "PYTHONHASHSEED": "0"}
    loopback = _loopback_interface() if group.nodes == 1 else None
    if loopback:
        environment.setdefault("GLOO_SOCKET_IFNAME", loopback)
        environment.setdefault("NCCL_SOCKET_IFNAME", loopback)
    return environment


def _loopback_interface() -> str | None:
    return next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)
