"""The devices and precisions that every numerical contract is checked on."""

from typing import NamedTuple

import pytest
import torch


class Device(NamedTuple):
    """Where a contract runs, and in which precision."""

    type: str
    dtype_name: str

    @property
    def dtype(self):
        return getattr(torch, self.dtype_name)

    @property
    def is_reduced(self):
        return self.dtype_name == "bfloat16"

    def within(self, float32, bfloat16):
        """Picks the tolerance of this precision."""
        return bfloat16 if self.is_reduced else float32

    def __str__(self):
        return f"{self.type}-{self.dtype_name}"


CPU = Device("cpu", "float32")

# bfloat16 runs on the CPU as well, so that its tolerances are tried where there is no GPU.
DEVICES = [
    pytest.param(CPU, marks=pytest.mark.contract),
    pytest.param(Device("cpu", "bfloat16"), marks=pytest.mark.contract),
    pytest.param(Device("cuda", "float32"), marks=[pytest.mark.contract, pytest.mark.gpu]),
    pytest.param(Device("cuda", "bfloat16"), marks=[pytest.mark.contract, pytest.mark.gpu]),
]


def on_devices(*, float32=True, cpu_bfloat16=True):
    """Returns some of `DEVICES`, for a test that names `device` among its own parameters."""
    left_out = [] if cpu_bfloat16 else [Device("cpu", "bfloat16")]
    if not float32:
        left_out += [CPU, Device("cuda", "float32")]
    return [entry for entry in DEVICES if entry.values[0] not in left_out]


def each_on_devices(cases, on_cpu_in_bfloat16):
    """Returns parameters of a device and a case. A CPU runs only the chosen cases in bfloat16."""
    return [
        pytest.param(*entry.values, *case, marks=entry.marks)
        for case in cases
        for entry in on_devices(cpu_bfloat16=on_cpu_in_bfloat16(*case))
    ]


def on_cpu(tensor):
    """Copies a tensor to the CPU, also if it is there already."""
    return tensor.detach().to("cpu", copy=True)


def relative_error(found, expected):
    """Returns the norm of the difference between two lists of tensors, over that of the second."""
    found = torch.cat([tensor.detach().cpu().double().flatten() for tensor in found])
    expected = torch.cat([tensor.detach().cpu().double().flatten() for tensor in expected])
    return float((found - expected).norm() / expected.norm())
