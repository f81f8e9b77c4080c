"""Builds the filter that denies a sandboxed program some system calls.

They are the calls that take memory which no limit counts, that reach the worker's keyring, or that
open large parts of the kernel which no ordinary program needs. See seccomp(2).
"""

import errno
import platform
import struct

from rollq.pipeline.system.sandbox.errors import SandboxFailure

# For each machine: the kernel's name for it, and its column in the numbers below.
MACHINES = {"x86_64": (0xC000003E, 0), "aarch64": (0xC00000B7, 1)}
DENIED = {
    "unshare": (272, 97),
    # Its flags are out of a filter's sight. The C library falls back on `clone`.
    "clone3": (435, 435),
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "mq_open": (240, 180),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "ptrace": (101, 117),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "io_uring_setup": (425, 425),
}
CLONE_NEWUSER = 0x10000000
SHARED_AND_ANONYMOUS = 0x21
# Calls that are denied if one argument has all of some flags: numbers, argument, flags.
DENIED_WITH_FLAGS = {
    # In a user namespace of its own a program could mount a file system of any size.
    "clone": ((56, 220), 0, CLONE_NEWUSER),
    # Such memory stays in use after it has left the program's address space.
    "mmap": ((9, 222), 3, SHARED_AND_ANONYMOUS),
}
# From here on are the numbers of x32, a second way to make each call.
FIRST_X32_CALL = 0x40000000

# Classic BPF's instructions, and where they find the parts of a call.
LOAD, AND, IF_EQUAL, IF_AT_LEAST, RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
NUMBER_AT, MACHINE_AT, ARGUMENTS_AT = 0, 4, 16
ALLOW = 0x7FFF0000
DENY = 0x00050000 | errno.ENOSYS


def system_call_filter() -> bytes:
    """Returns the filter for this machine, as bubblewrap's `--seccomp` reads it."""
    if platform.machine() not in MACHINES:
        raise SandboxFailure(f"rollq uses bubblewrap only on {' and '.join(MACHINES)}")
    machine, column = MACHINES[platform.machine()]
    deny = _step(RETURN, DENY)
    steps = [_step(LOAD, MACHINE_AT), _step(IF_EQUAL, machine, skip_if_so=1), deny]
    steps += [_step(LOAD, NUMBER_AT), _step(IF_AT_LEAST, FIRST_X32_CALL, skip_if_not=1), deny]
    for numbers in DENIED.values():
        steps += [_step(IF_EQUAL, numbers[column], skip_if_not=1), deny]
    for numbers, argument, flags in DENIED_WITH_FLAGS.values():
        check = [
            _step(LOAD, ARGUMENTS_AT + 8 * argument),
            _step(AND, flags),
            _step(IF_EQUAL, flags, skip_if_not=1),
            deny,
            _step(RETURN, ALLOW),
        ]
        steps += [_step(IF_EQUAL, numbers[column], skip_if_not=len(check)), *check]
    return b"".join([*steps, _step(RETURN, ALLOW)])


def _step(instruction: int, value: int, skip_if_so: int = 0, skip_if_not: int = 0) -> bytes:
    return struct.pack("HBBI", instruction, skip_if_so, skip_if_not, value)
