"""Starts vLLM's own OpenAI-compatible server on loopback."""

import contextlib
import os
import sys

from rollq.pipeline.system.vllm_setup import CPU_ENVIRONMENT, ENVIRONMENT
from tests.processes.ports import free_port
from tests.processes.services import fetch, running, wait_until

API_KEY = "the-right-key"


@contextlib.contextmanager
def vllm_server(model, name, *arguments):
    """Yields the base URL of a server that has a model under a name, and wants API_KEY."""
    port = free_port()
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", model]
    command += ["--served-model-name", name, "--host", "127.0.0.1", "--port", port]
    command += ["--dtype", "float32", "--enforce-eager", "--kv-cache-memory-bytes", 2**28]
    command += ["--gpu-memory-utilization", 0.05, *arguments]
    environment = ENVIRONMENT | CPU_ENVIRONMENT
    environment |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_API_KEY": API_KEY}
    environment["PATH"] = os.pathsep.join([os.environ["PATH"], os.path.dirname(sys.executable)])  # noqa: PTH120
    with running(command, environment) as server:
        wait_until(
            lambda: server.poll() or fetch(f"http://127.0.0.1:{port}/health") is not None, 240
        )
        yield f"http://127.0.0.1:{port}/v1"
