"""Checks the fused attention kernel against plain attention before a policy relies on it."""

import functools
import math

import numpy as np
import torch
from torch import Tensor, nn

from rollq.pipeline.models.fast_path.kernels import fused
from rollq.pipeline.models.fast_path.kernels.block import Scoring
from rollq.pipeline.models.fast_path.tree import PrefixTree, build_tree
from rollq.pipeline.models.fast_path.tree_layout import TreeLayout

HEADS = 4
KEY_HEADS = 2
# Short enough that a window which is off by one shows.
WINDOW = 20
# The error of a tensor, over its norm. Rounding to bfloat16 makes about 0.003.
TOLERANCE = 0.02
COMPARED = ("output", "query gradient", "key gradient", "value gradient", "sink gradient")


def choose_kernels(
    body: nn.Module, device: torch.device, dtype: torch.dtype
) -> tuple[frozenset[int], str | None]:
    """Returns the head sizes that a model runs fused, and a warning if one failed its check."""
    if device.type not in fused.DEVICE_TYPES or dtype != torch.bfloat16:
        return frozenset(), None
    sizes = sorted(_head_sizes(body).intersection(fused.HEAD_SIZES))
    reasons = {size: why_not_fused(device, size) for size in sizes}
    passed = frozenset(size for size in sizes if not reasons[size])
    reason = next(filter(None, reasons.values()), None)
    if not reason:
        return passed, None
    return passed, (
        f"Attention runs on a slower kernel, because {reason}. The results are still right. "
        "FlashAttention needs an Ampere GPU or newer; `rollq doctor` checks the driver and torch."
    )


@functools.cache
def why_not_fused(device: torch.device, head_size: int = 128) -> str | None:
    """Returns why the fused kernel cannot be used on a device, or None if it passes its check.

    Each size of head has a kernel of its own, which a process checks once.
    """
    if device.type not in fused.DEVICE_TYPES:
        return "FlashAttention needs a CUDA GPU"
    try:
        with torch.inference_mode(False), torch.autocast(device.type, enabled=False):
            difference = _difference_from_plain(device, head_size)
    except torch.OutOfMemoryError:
        # That says nothing about the kernel, so it must not be remembered.
        raise
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0].rstrip(".")
        difference = f"it raised {type(error).__name__}: {first_line}"
    if not difference:
        return None
    return f"FlashAttention failed its self-check at head size {head_size}: {difference}"


def _head_sizes(body: nn.Module) -> set[int]:
    """Finds the sizes of a model's heads, under the names that transformers' layers give them."""
    names = ("head_dim", "head_size")
    return {getattr(layer, name, 0) for layer in body.modules() for name in names}


@torch.enable_grad()
def _difference_from_plain(device: torch.device, head_size: int) -> str | None:
    """Describes the first result in which the kernel differs from plain attention, if any does."""
    tree = _tree()
    layout = TreeLayout(tree, device, [head_size])
    # A generator of its own leaves the job's random numbers alone.
    generator = torch.Generator().manual_seed(0)
    shapes = [
        (len(tree.tokens), heads, head_size) for heads in (HEADS, HEADS, KEY_HEADS, KEY_HEADS)
    ]
    grad, q, k, v = (torch.randn(shape, generator=generator).bfloat16() for shape in shapes)
    sinks = torch.linspace(0, 3, HEADS).bfloat16()
    # Not the scale that the kernel would take by default.
    scale = 1.5 * head_size**-0.5
    for window, inputs in [(None, [q, k, v]), (WINDOW, [q, k, v, sinks])]:
        scoring = Scoring(scale, window)
        exact = [tensor.double().requires_grad_() for tensor in inputs]
        expected = _plain_attention(tree, scoring, *exact)
        expected_gradients = torch.autograd.grad(expected, exact, grad.double())
        tried = [tensor.to(device, copy=True).requires_grad_() for tensor in inputs]
        tried_sinks = tried[3] if window else None
        found = layout.attend(nn.Identity(), tried[0], tried[1], tried[2], scoring, tried_sinks)
        found_gradients = torch.autograd.grad(found, tried, grad.to(device))
        results = ([found, *found_gradients], [expected, *expected_gradients])
        for name, result, reference in zip(COMPARED, *results, strict=False):
            error = float((result.cpu() - reference).detach().norm() / reference.detach().norm())
            case = " with a window and sinks" if window else ""
            if not math.isfinite(error):
                return f"its {name}{case} is not finite"
            if error > TOLERANCE:
                return f"its {name}{case} is off by {error:.0%}"
    return None


def _tree() -> PrefixTree:
    """Makes a tree with nested prefixes, a duplicate, a segment of one node and a second root.

    Its longest paths span more than one of the kernel's tiles of 128.
    """
    prompt = [0] * 70
    long = prompt + [1] * 122
    branches = [long, long, prompt, long[:150] + [2] * 41, [*long[:150], 3], prompt + [4] * 30]
    return build_tree([*branches, [5] * 9])


def _plain_attention(
    tree: PrefixTree, scoring: Scoring, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None
) -> Tensor:
    """Computes attention from the scores of all pairs of nodes."""
    visible = np.zeros((len(q), len(q)), dtype=bool)
    for path in tree.paths:
        for position, node in enumerate(path):
            seen = path[: position + 1]
            visible[node, seen[-scoring.window :] if scoring.window else seen] = True
    k, v = (tensor.repeat_interleave(HEADS // KEY_HEADS, dim=1) for tensor in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * scoring.scale
    weights = scores.exp() * torch.from_numpy(visible)
    total = weights.sum(-1, keepdim=True)
    if sinks is not None:
        total = total + sinks.exp()[:, None, None]
    return torch.einsum("hqk,khd->qhd", weights / total, v)
