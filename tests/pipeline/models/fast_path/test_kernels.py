"""Each attention kernel against plain attention, what it keeps, and the fused one's self-check."""

import contextlib
import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rollq.pipeline.models.fast_path import tree_layout
from rollq.pipeline.models.fast_path.kernels import cpu, fused, masked
from rollq.pipeline.models.fast_path.kernels.block import Scoring
from rollq.pipeline.models.fast_path.self_check import why_not_fused
from rollq.pipeline.models.fast_path.tree import build_tree
from rollq.pipeline.models.fast_path.tree_layout import TreeLayout
from tests.devices import relative_error
from tests.fused_attention import flash_backward, flash_forward, fused_attention_on_cpu

CPU = torch.device("cpu")
DIM = 16
PROMPT = [0] * 21
LONG = PROMPT + [1] * 43
# Nested prefixes, a duplicate, a sequence that ends inside another, single nodes and three roots.
SEQUENCES = [LONG, LONG, PROMPT, LONG[:40] + [2] * 30, [*LONG[:40], 3], PROMPT + [4] * 5]
SEQUENCES += [[*PROMPT, 5], PROMPT + [6] * 12, [7] * 14, [8]]
SCORINGS = {
    "causal": Scoring(0.4),
    "a window": Scoring(0.4, window=7),
    "a window of one": Scoring(0.4, window=1),
    "a window that only long paths fill": Scoring(0.4, window=33),
    "a soft cap": Scoring(0.4, window=33, softcap=1.5),
}


@pytest.fixture(params=["cpu", "masked", "fused", "fused in several calls"])
def make_layout(request, device, monkeypatch):
    """Gives what lays a tree out on one kernel, in blocks of a few queries."""
    kernel = request.param
    is_fused = kernel.startswith("fused")
    if (is_fused and not device.is_reduced) or (kernel == "cpu" and device.type != "cpu"):
        pytest.skip("no policy runs this kernel here")
    monkeypatch.setattr(masked, "QUERIES_PER_BLOCK", 16)
    monkeypatch.setattr(cpu, "LONG_SEGMENT", 12)
    if kernel == "masked":
        monkeypatch.setattr(tree_layout, "cpu_blocks", masked.masked_blocks)
    if kernel == "fused in several calls":
        monkeypatch.setattr(fused, "KEYS_PER_CALL", 66)
    with fused_attention_on_cpu() if device.type == "cpu" else contextlib.nullcontext():
        sizes = [DIM] if is_fused else []
        yield lambda tree: TreeLayout(tree, torch.device(device.type), sizes)


def make_inputs(tree, device):
    """Returns queries, keys, values and sinks, with three query heads to a key head."""
    torch.manual_seed(0)
    shapes = [*((len(tree.tokens), heads, DIM) for heads in (6, 2, 2)), (6,)]
    return [torch.randn(shape).to(device.type, device.dtype).requires_grad_() for shape in shapes]


def plain_attention(tree, scoring, q, k, v, sinks):
    """Attends along each sequence by itself."""
    outputs = {}
    for path in tree.paths:
        keys, values = (tensor[path].repeat_interleave(3, dim=1) for tensor in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q[path], keys) * scoring.scale
        if scoring.softcap:
            scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
        visible = torch.ones(len(path), len(path), dtype=torch.bool).tril()
        if scoring.window:
            visible = visible.triu(1 - scoring.window)
        scores = scores.masked_fill(~visible, -torch.inf)
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(path), 1)], dim=-1)
        attended = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :-1], values)
        outputs |= zip(path, attended, strict=True)
    return torch.stack([outputs[node] for node in range(len(q))])


@pytest.mark.parametrize("scoring", SCORINGS.values(), ids=SCORINGS)
def test_a_kernel_gives_plain_attentions_output_and_gradients(device, make_layout, scoring):
    tree = build_tree(SEQUENCES)
    inputs = q, k, v, sinks = make_inputs(tree, device)
    exact = [tensor.detach().cpu().double().requires_grad_() for tensor in inputs]
    grad = torch.randn(q.shape).to(device.dtype)
    found = make_layout(tree).attend(None, q, k, v, scoring, sinks)
    expected = plain_attention(tree, scoring, *exact)
    results = [found, *torch.autograd.grad(found, inputs, grad.to(device.type))]
    references = [expected, *torch.autograd.grad(expected, exact, grad.double())]
    for result, reference in zip(results, references, strict=True):
        assert relative_error([result], [reference]) < device.within(1e-5, 0.015)


def test_a_shared_prompt_is_kept_once_for_the_backward_pass(device, make_layout):
    tree = build_tree([[0] * 60 + [rollout] * 3 for rollout in range(1, 20)])
    q, k, v, _ = make_inputs(tree, device)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda nothing: nothing):
        output = make_layout(tree).attend(None, q, k, v, Scoring(0.4), None)
    one_for_each_head = len(q) * q.shape[1]
    expected = sum(tensor.numel() for tensor in (q, k, v, output)) + one_for_each_head
    assert sum(tensor.numel() for tensor in kept) == expected


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        results = operator(*arguments, **(options or {}))
        tensors = [leaf for leaf in tree_leaves(results) if isinstance(leaf, torch.Tensor)]
        self.size = max([self.size, *(tensor.numel() for tensor in tensors)])
        return results


@pytest.mark.parametrize("scoring", [Scoring(0.4), Scoring(0.4, 40), Scoring(0.4, softcap=1.5)])
def test_no_tensor_grows_faster_than_the_length(device, make_layout, scoring):
    sizes = []
    for length in (64, 128):
        tree = build_tree([[0] * length + [rollout] * length for rollout in (1, 2)])
        q, k, v, _ = make_inputs(tree, device)
        with LargestTensor() as largest:
            make_layout(tree).attend(None, q, k, v, scoring, None).sum().backward()
        sizes.append(largest.size)
    assert sizes[1] <= 2 * sizes[0]


def test_copies_of_a_long_prompt_are_spread_over_calls():
    tree = build_tree([[0] * 15_000 + [rollout] * 20 for rollout in range(1, 65)])
    nodes = torch.arange(len(tree.tokens))
    keys = [len(block.at_keys(nodes)) for block in fused.fused_blocks(tree, None, CPU)]
    assert keys == [8 * 15_020] * 8
    (windowed,) = fused.fused_blocks(tree, 128, CPU)
    assert len(windowed.at_keys(nodes)) == 15_020 + 63 * (127 + 20)


def test_very_many_short_rollouts_are_spread_over_calls():
    tree = build_tree([[0, rollout] for rollout in range(1, 1201)])
    queries = [block.queries for block in fused.fused_blocks(tree, None, CPU)]
    assert queries == [slice(0, 513), slice(513, 1025), slice(1025, 1201)]


def test_the_kernel_passes_its_self_check_once_and_draws_no_random_numbers(device):
    if not device.is_reduced:
        pytest.skip("the fused kernel is for bfloat16")
    runs = []

    def counted(*arguments, **options):
        runs.append(options)
        return flash_forward(*arguments, **options)

    state = torch.get_rng_state()
    with fused_attention_on_cpu(counted) if device.type == "cpu" else contextlib.nullcontext():
        with torch.inference_mode():
            assert why_not_fused(torch.device(device.type), 64) is None
        runs.clear()
        assert why_not_fused(torch.device(device.type), 64) is None
    assert not runs
    assert torch.equal(torch.get_rng_state(), state)


def with_a_longer_window(*arguments, window_size_left, **options):
    longer = window_size_left + (window_size_left > 0)
    return flash_forward(*arguments, window_size_left=longer, **options)


def with_the_default_scale(q, *arguments, scale, **options):
    return flash_forward(q, *arguments, scale=q.shape[-1] ** -0.5, **options)


def with_one_nan(*arguments, **options):
    grad_q, grad_k, grad_v = flash_backward(*arguments, **options)
    grad_k[-1, 0, 0] = torch.nan
    return grad_q, grad_k, grad_v


def with_its_own_logsumexp(grad, q, k, v, output, logsumexp, *arguments, **options):
    _, own, *_ = flash_forward(q, k, v, *arguments[:6], False, **options)
    return flash_backward(grad, q, k, v, output, own, *arguments, **options)


def raising(error, *arguments, **options):
    raise error


TOO_OLD = RuntimeError("FlashAttention only supports Ampere GPUs or newer.\nSecond line")


@pytest.mark.parametrize(
    ("broken", "reason"),
    [
        ({"forward": with_a_longer_window}, "its output with a window and sinks is off by"),
        ({"forward": with_the_default_scale}, "its output is off by"),
        ({"backward": with_one_nan}, "its key gradient is not finite"),
        ({"backward": with_its_own_logsumexp}, "its query gradient with a window and sinks is off"),
        ({"forward": functools.partial(raising, TOO_OLD)}, "only supports Ampere GPUs or newer"),
    ],
)
def test_the_self_check_says_what_is_wrong_with_a_kernel(broken, reason):
    with fused_attention_on_cpu(**broken):
        found = why_not_fused(CPU, 16)
    assert reason in found
    assert "\n" not in found


def test_a_self_check_that_runs_out_of_memory_does_not_condemn_the_kernel():
    errors = [torch.OutOfMemoryError("CUDA out of memory")]

    def short_of_memory_once(*arguments, **options):
        if errors:
            raise errors.pop()
        return flash_forward(*arguments, **options)

    with fused_attention_on_cpu(short_of_memory_once):
        with pytest.raises(torch.OutOfMemoryError):
            why_not_fused(CPU, 16)
        assert why_not_fused(CPU, 16) is None


def test_a_cpu_has_no_fused_kernel():
    assert why_not_fused(CPU) == "FlashAttention needs a CUDA GPU"
