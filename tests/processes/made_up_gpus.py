"""A stand-in for NVIDIA's driver library, through which the real pynvml finds made-up GPUs."""

import os
import subprocess
from typing import NamedTuple

SOURCE = """
#include <stdio.h>
#include <unistd.h>

enum { SUCCESS = 0, UNINITIALIZED = 1, NOT_SUPPORTED = 3, VERSION_MISMATCH = 25 };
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

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = sizeof gpus / sizeof *gpus;
    return users > 0 ? SUCCESS : UNINITIALIZED;
}
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu **gpu) {
    *gpu = &gpus[index];
    return SUCCESS;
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
UNSUPPORTED = -1
# What the driver does when it is started, in C.
WORKS = ""
IS_NOT_LOADED = "return 9"
HANGS = "sleep(600)"


class MadeUpGpu(NamedTuple):
    uuid: str
    busy_percent: int = 50
    used_bytes: int = 100 * 2**20


def made_up_gpus(folder, gpus, driver=WORKS):
    """Compiles the library into `folder`, and returns the variables that make a child load it."""
    table = ", ".join(f'{{"{gpu.uuid}", {gpu.busy_percent}, {gpu.used_bytes}}}' for gpu in gpus)
    command = ["cc", "-shared", "-fPIC", f"-DGPUS={table}", f"-DON_INIT={driver}"]
    command += ["-o", folder / "libnvidia-ml.so.1", "-x", "c", "-"]
    subprocess.run(command, input=SOURCE, text=True, check=True)
    search_path = filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])
    return {"LD_LIBRARY_PATH": os.pathsep.join(search_path)}
