"""A stand-in for NVIDIA's driver library, through which the real pynvml finds made-up GPUs."""

import json
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

SOURCE = """
#include <stdio.h>
#include <unistd.h>

enum { SUCCESS = 0, UNINITIALIZED = 1, NOT_SUPPORTED = 3, IS_LOST = 15, VERSION_MISMATCH = 25 };
typedef unsigned long long Bytes;
typedef struct { const char *uuid; int busy_percent; long long used_bytes; } Gpu;
typedef struct { unsigned gpu, memory; } Utilization;
typedef struct { Bytes total, free, used; } Memory;
typedef struct { unsigned version; Bytes total, reserved, free, used; } MemoryV2;

static const Bytes TOTAL = 80ULL << 30, RESERVED = 500ULL << 20;
static Gpu gpus[] = { GPUS };
static int users;

int nvmlInitWithFlags(unsigned flags) { ON_INIT; users++; return SUCCESS; }
int nvmlShutdown(void) { users--; return SUCCESS; }

int nvmlSystemGetDriverVersion(char *version, unsigned length) {
    snprintf(version, length, "550.54.15");
    return SUCCESS;
}
int nvmlSystemGetCudaDriverVersion(int *version) { *version = 12040; return SUCCESS; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = sizeof gpus / sizeof *gpus;
    return users > 0 ? SUCCESS : UNINITIALIZED;
}
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu **gpu) {
    *gpu = &gpus[index];
    return access(LOST_FILE, F_OK) == 0 ? IS_LOST : SUCCESS;
}
int nvmlDeviceGetUUID(Gpu *gpu, char *uuid, unsigned length) {
    snprintf(uuid, length, "%s", gpu->uuid);
    return SUCCESS;
}
int nvmlDeviceGetUtilizationRates(Gpu *gpu, Utilization *rates) {
    *rates = (Utilization){ gpu->busy_percent, 0 };
    return gpu->busy_percent < 0 ? NOT_SUPPORTED : SUCCESS;
}
int nvmlDeviceGetMemoryInfo(Gpu *gpu, Memory *memory) {
    Bytes used = gpu->used_bytes + RESERVED;
    *memory = (Memory){ TOTAL, TOTAL - used, used };
    return gpu->used_bytes < 0 ? NOT_SUPPORTED : SUCCESS;
}
int nvmlDeviceGetMemoryInfo_v2(Gpu *gpu, MemoryV2 *memory) {
    if (memory->version != (sizeof *memory | 2 << 24)) return VERSION_MISMATCH;
    Bytes used = gpu->used_bytes;
    *memory = (MemoryV2){ memory->version, TOTAL, RESERVED, TOTAL - RESERVED - used, used };
    return gpu->used_bytes < 0 ? NOT_SUPPORTED : SUCCESS;
}
"""
# Python runs it at the start of each process. It turns the child that probes GPUs into a stand-in.
SITE_CUSTOMIZE = """
import os, sys
if "rollq.pipeline.preflight.gpu_probes" in sys.orig_argv:
    os.execv(sys.executable, [sys.executable, {stand_in!r}, *sys.orig_argv[-2:]])
"""
UNSUPPORTED = -1
TOTAL_BYTES = 80 * 2**30 - 500 * 2**20
# What the driver does when it is started, in C.
WORKS = ""
IS_NOT_LOADED = "return 9"
HANGS = "sleep(600)"


class MadeUpGpu(NamedTuple):
    uuid: str
    busy_percent: int = 50
    used_bytes: int = 100 * 2**20


def made_up_gpus(folder, gpus, driver=WORKS, real_probes=False):
    """Compiles the library into `folder`, and returns the variables that make a child load it.

    The real probes find that torch cannot use these GPUs. Their stand-in finds all well, unless
    `tell_probes` says otherwise, and jobs then run on the CPU.
    """
    table = ", ".join(f'{{"{gpu.uuid}", {gpu.busy_percent}, {gpu.used_bytes}}}' for gpu in gpus)
    command = ["cc", "-shared", "-fPIC", f"-DGPUS={table}", f"-DON_INIT={driver}"]
    command += [f'-DLOST_FILE="{folder / "lost"}"']
    command += ["-o", folder / "libnvidia-ml.so.1", "-x", "c", "-"]
    subprocess.run(command, input=SOURCE, text=True, check=True)
    if not real_probes:
        stand_in = str(Path(__file__).with_name("made_up_probes.py"))
        (folder / "sitecustomize.py").write_text(SITE_CUSTOMIZE.format(stand_in=stand_in))
    environment = {"MADE_UP_VERDICTS": str(folder / "verdicts.json")}
    for name in ("LD_LIBRARY_PATH", "PYTHONPATH"):
        environment[name] = os.pathsep.join(filter(None, [str(folder), os.environ.get(name)]))
    return environment


def lose_gpus(folder):
    """Has the driver answer from now on as it does once a GPU has fallen off the bus."""
    (folder / "lost").touch()


def tell_probes(folder, **verdicts):
    """Sets what the stand-in finds: for a part a level and a text, "crash", "hang" or "full"."""
    (folder / "verdicts.json").write_text(json.dumps(verdicts))
