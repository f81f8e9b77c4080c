"""A stand-in for CUDA's FlashAttention, so that a CPU can run the code that calls it."""

import contextlib
import itertools
from collections import Counter
from unittest import mock

import torch
from torch.utils._python_dispatch import _disable_current_modes

from rollq.pipeline.models.fast_path import self_check
from rollq.pipeline.models.fast_path.kernels import fused

# What the kernel takes. A test may add float32, to compare with no rounding in the way.
DTYPES = (torch.bfloat16, torch.float16)


@contextlib.contextmanager
def fused_attention_on_cpu(forward=None, backward=None):
    """Makes bfloat16 policies that are made and run inside it take the CUDA path on the CPU.

    It yields a count of the "forward" and "backward" calls on real tensors. On fake ones torch
    works out the shapes, and only a `TorchDispatchMode` sees the calls. `forward` and `backward`
    replace the stand-in's.
    """
    calls = Counter()
    compare = self_check._difference_from_plain

    def counted(name, kernel):
        def run(*arguments, **options):
            calls[name] += 1
            return kernel(*arguments, **options)

        return run

    def compare_unseen(*arguments):
        """Runs the self-check on real tensors, and keeps it out of every count."""
        before = calls.copy()
        try:
            with _disable_current_modes():
                return compare(*arguments)
        finally:
            calls.clear()
            calls.update(before)

    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.object(fused, "DEVICE_TYPES", ("cpu", "cuda")),
        mock.patch.object(self_check, "_difference_from_plain", compare_unseen),
    ):
        kernels = {"forward": forward or flash_forward, "backward": backward or flash_backward}
        for name, kernel in kernels.items():
            library.impl(f"_flash_attention_{name}", counted(name, kernel), "CPU")
        self_check.why_not_fused.cache_clear()
        try:
            yield calls
        finally:
            self_check.why_not_fused.cache_clear()


def flash_forward(q, k, v, starts_q, starts_k, max_q, max_k, dropout, is_causal, debug, **options):
    check_arguments(q, k, v, starts_q, starts_k, max_q, max_k, dropout)
    output = torch.empty_like(q)
    logsumexp = torch.empty(q.shape[1], len(q))
    for rows, keys in segments(starts_q, starts_k):
        scores = scores_of(q[rows], k[keys], is_causal, **options)
        logsumexp[:, rows] = scores.logsumexp(-1)
        weights = scores.softmax(-1).to(q.dtype).float()
        output[rows] = torch.einsum("hqk,khd->qhd", weights, for_each_head(v[keys], q))
    seed, offset = torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)
    return output, logsumexp, seed, offset, q.new_empty(0)


def flash_backward(
    grad, q, k, v, output, logsumexp, starts_q, starts_k, max_q, max_k, dropout, is_causal, *unused,
    **options,
):  # fmt: skip
    """Takes the weights from the logsumexp and the output that it is given, as the kernel does."""
    check_arguments(q, k, v, starts_q, starts_k, max_q, max_k, dropout)
    assert (grad.dtype, output.dtype, logsumexp.dtype) == (q.dtype, q.dtype, torch.float32)
    assert grad.shape == output.shape == q.shape
    assert logsumexp.shape == (q.shape[1], len(q))
    assert logsumexp.is_contiguous()
    grad_q, grad_k, grad_v = map(torch.empty_like, (q, k, v))

    def for_each_key_head(tensor):
        return tensor.to(k.dtype).unflatten(1, (k.shape[1], -1)).sum(2)

    for rows, keys in segments(starts_q, starts_k):
        scores = scores_of(q[rows], k[keys], is_causal, **options)
        weights = (scores - logsumexp[:, rows, None]).exp()
        grads = grad[rows].float()
        grad_weights = torch.einsum("qhd,khd->hqk", grads, for_each_head(v[keys], q))
        mean = torch.einsum("qhd,qhd->hq", grads, output[rows].float())[..., None]
        grad_scores = (weights * (grad_weights - mean)).to(q.dtype).float() * options["scale"]
        grad_q[rows] = torch.einsum("hqk,khd->qhd", grad_scores, for_each_head(k[keys], q))
        grad_k[keys] = for_each_key_head(torch.einsum("hqk,qhd->khd", grad_scores, q[rows].float()))
        grad_v[keys] = for_each_key_head(torch.einsum("hqk,qhd->khd", weights, grads))
    return grad_q, grad_k, grad_v


def check_arguments(q, k, v, starts_q, starts_k, max_q, max_k, dropout):
    """Refuses what the real kernel refuses, or would compute wrongly."""
    assert q.dtype == k.dtype == v.dtype
    assert q.dtype in DTYPES
    assert k.shape == v.shape
    assert q.shape[2] == k.shape[2]
    assert q.shape[2] in range(8, 257, 8)
    assert q.shape[1] % k.shape[1] == 0
    assert q.stride(2) == k.stride(2) == v.stride(2) == 1
    assert dropout == 0
    for starts, tensor, most in [(starts_q, q, max_q), (starts_k, k, max_k)]:
        assert starts.dtype == torch.int32
        assert (starts[0], starts[-1]) == (0, len(tensor))
        assert 1 <= starts.diff().min() <= starts.diff().max() <= most


def segments(starts_q, starts_k):
    """Pairs each segment's slice of the queries with its slice of the keys."""
    slices = [
        itertools.starmap(slice, itertools.pairwise(starts.tolist()))
        for starts in (starts_q, starts_k)
    ]
    return zip(*slices, strict=True)


def for_each_head(tensor, q):
    return tensor.float().repeat_interleave(q.shape[1] // tensor.shape[1], dim=1)


def scores_of(q, k, is_causal, scale, window_size_left=-1, window_size_right=-1):
    """Returns a segment's masked scores. The last query is at the position of the last key."""
    scores = torch.einsum("qhd,khd->hqk", q.float(), for_each_head(k, q)) * scale
    distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    right = 0 if is_causal else window_size_right
    if right >= 0:
        scores.masked_fill_(distance < -right, -torch.inf)
    if window_size_left >= 0:
        scores.masked_fill_(distance > window_size_left, -torch.inf)
    return scores
