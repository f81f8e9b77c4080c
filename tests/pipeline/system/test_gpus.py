"""`visible_gpus` through the real pynvml, in a child process that loads a made-up driver."""

import ctypes.util
import json
import os
import subprocess

import pytest

from rollq.pipeline.system.gpus import Gpu, visible_gpus
from rollq.pipeline.system.processes import PYTHON
from tests.processes.made_up_gpus import (
    HANGS,
    IS_NOT_LOADED,
    TOTAL_BYTES,
    UNSUPPORTED,
    MadeUpGpu,
    made_up_gpus,
)

MIB = 2**20
GPUS = [
    MadeUpGpu("GPU-aaa", 97, 1000 * MIB),
    MadeUpGpu("GPU-bbb", UNSUPPORTED, 5 * MIB - 1000),
    MadeUpGpu("GPU-ccc", 0, UNSUPPORTED),
]
PROGRAM = """
import json
from rollq.pipeline.system import gpus
gpus.DRIVER_TIMEOUT_SECONDS = {timeout}
print(json.dumps(gpus.visible_gpus()))
"""


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return made_up_gpus(tmp_path_factory.mktemp("driver"), GPUS)


def gpus_seen(driver, listed, timeout=60):
    environment = os.environ | driver
    del environment["CUDA_VISIBLE_DEVICES"]
    if listed is not None:
        environment["CUDA_VISIBLE_DEVICES"] = listed
    command = [*PYTHON, "-c", PROGRAM.format(timeout=timeout)]
    return [Gpu(*gpu) for gpu in json.loads(subprocess.check_output(command, env=environment))]


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        (
            None,
            [Gpu("0", 97, 1000, TOTAL_BYTES), Gpu("1", None, 5, TOTAL_BYTES), Gpu("2", 0, None)],
        ),
        ("1,7,0", [Gpu("1", None, 5, TOTAL_BYTES)]),
        ("1,", [Gpu("1", None, 5, TOTAL_BYTES)]),
        ("2, 0", [Gpu("2", 0, None), Gpu("0", 97, 1000, TOTAL_BYTES)]),
        ("GPU-aa,MIG-c", [Gpu("GPU-aa", 97, 1000, TOTAL_BYTES), Gpu("MIG-c")]),
        ("", []),
        ("-1", []),
    ],
)
def test_only_the_gpus_that_this_process_may_see_count(driver, listed, expected):
    assert gpus_seen(driver, listed) == expected


def test_a_driver_that_is_not_loaded_gives_no_gpus(tmp_path):
    assert gpus_seen(made_up_gpus(tmp_path, GPUS, IS_NOT_LOADED), "MIG-c") == []


def test_a_driver_that_hangs_gives_no_gpus(tmp_path):
    assert gpus_seen(made_up_gpus(tmp_path, GPUS, HANGS), None, timeout=0.1) == []


def test_a_driver_that_hangs_is_not_asked_again(tmp_path):
    asking = PROGRAM.format(timeout=0.1)
    program = f"{asking}\n{asking}\nimport threading\nprint(threading.active_count())"
    environment = os.environ | made_up_gpus(tmp_path, GPUS, HANGS) | {"CUDA_VISIBLE_DEVICES": "0"}
    printed = subprocess.check_output([*PYTHON, "-c", program], env=environment, text=True)
    assert printed.split() == ["[]", "[]", "2"]


def test_a_machine_without_the_library_has_no_gpus(monkeypatch):
    if ctypes.util.find_library("nvidia-ml"):
        pytest.skip("this machine has NVIDIA's library")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert visible_gpus() == []
