"""A model's own attention, run a block of queries at a time so that its memory is linear.

transformers makes a mask of [tokens, tokens] for a window, and keeps scores of that size for a soft
cap or for sinks. Here its masks are only described, and each block makes its own part.
"""

import functools
import re
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from rollq.pipeline.models.plain_path.architectures import source_of

QUERIES_PER_BLOCK = 512
# The name under which transformers knows each of its own kernels when that runs in blocks.
IN_BLOCKS = {"sdpa": "rollq_fused_blocks", "eager": "rollq_eager_blocks"}

MakeMask = Callable[..., Any]


def attend_in_blocks(body: PreTrainedModel) -> bool:
    """Puts a text model's attention in blocks if it can, and returns whether memory is linear."""
    source = source_of(body)
    kernel = body.config._attn_implementation
    if kernel in IN_BLOCKS.values() or not re.search(r"^class \w*Attention", source, re.MULTILINE):
        return True
    takes_any_kernel = "def eager_attention_forward(" in source
    # Such code would take another branch for a kernel that it does not know.
    asks_for_kernel = re.search(r'_attn_implementation.*"(eager|sdpa)"', source)
    if kernel not in IN_BLOCKS or asks_for_kernel or not takes_any_kernel:
        return False
    body.config._attn_implementation = IN_BLOCKS[kernel]
    return True


class LazyMask(Tensor):
    """A mask of [batch, 1, queries, keys] that takes no memory until an operation reads it.

    So a model that works on its mask, and does not only pass it on, still gets the real one.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _make: MakeMask
    _options: dict[str, Any]
    whole: Tensor | None

    def __new__(cls, make: MakeMask, options: dict[str, Any]) -> "LazyMask":
        shape = (options["batch_size"], 1, options["q_length"], options["kv_length"])
        dtype = torch.bool if make is sdpa_mask else options["dtype"]
        mask = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=options["device"])
        mask._make = make
        mask._options = options
        mask.whole = None
        return mask

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Autograd does this to each tensor that activation checkpointing keeps.
        if operation is torch.ops.aten.detach.default and args[0].whole is None:
            return cls(args[0]._make, args[0]._options)
        args, kwargs = tree_map_only(cls, cls.made_whole, (args, kwargs or {}))
        return operation(*args, **kwargs)

    def made_whole(self) -> Tensor:
        if self.whole is None:
            self.whole = self.part(slice(0, self.shape[2]), slice(0, self.shape[3]))
        return self.whole

    def part(self, queries: slice, keys: slice) -> Tensor:
        """Makes the mask of these queries and keys."""
        if self.whole is not None:
            return self.whole[:, :, queries, keys]
        changes = {
            "q_length": queries.stop - queries.start,
            "kv_length": keys.stop - keys.start,
            "q_offset": queries.start,
            "kv_offset": keys.start,
            "allow_is_causal_skip": False,
        }
        mask: Tensor = self._make(**self._options | changes)
        return mask

    def keys_for(self, queries: slice) -> slice:
        """Returns a span outside which these queries see no key."""
        # transformers allows the skip only for a causal mask with nothing laid over it.
        is_causal = self._options.get("allow_is_causal_skip")
        # A model that has read the mask may have changed it.
        if not is_causal or self.whole is not None:
            return slice(0, self.shape[3])
        window = self._options.get("local_size")
        return slice(max(0, queries.start - window + 1) if window else 0, queries.stop)


def _mask(make: MakeMask, **options: Any) -> Any:
    """Returns what `make` would, but lazily for a long sequence that starts at its first token."""
    length = options["q_length"]
    is_long_start = length > QUERIES_PER_BLOCK and length == options["kv_length"]
    if not is_long_start or options.get("allow_is_bidirectional_skip"):
        return make(**options)
    is_windowed = (options.get("local_size") or length) < length
    is_causal = options.get("allow_is_causal_skip") and options.get("attention_mask") is None
    if make is sdpa_mask and is_causal and not is_windowed and _fuses_grouped_heads(options):
        return None
    return LazyMask(make, options)


def _fuses_grouped_heads(options: dict[str, Any]) -> bool:
    """Whether torch has a fused kernel for grouped heads. For float32 on CUDA it keeps all scores.

    Given a mask, transformers repeats the keys for each head, and there is one.
    """
    is_float32 = options["dtype"] == torch.float32 and not torch.is_autocast_enabled("cuda")
    return not is_float32 or torch.device(options["device"]).type != "cuda"


def _attention(
    kernel: Callable[..., Any],
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> Any:
    """Takes tensors of [batch, heads, tokens, dim], and returns [batch, tokens, heads, dim]."""
    mask = attention_mask
    if not isinstance(mask, LazyMask):
        return kernel(module, query, key, value, mask, **options)
    # Such as a bias for each pair of tokens, which would have to be cut too.
    has_table = any(isinstance(option, Tensor) and option.ndim > 2 for option in options.values())
    fits_mask = (query.shape[2], key.shape[2]) == mask.shape[2:]
    if has_table or not fits_mask:
        return kernel(module, query, key, value, mask.made_whole(), **options)

    def attend(queries: slice, keys: slice, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        part = mask.part(queries, keys)
        output: Tensor = kernel(module, q, k[:, :, keys], v[:, :, keys], part, **options)[0]
        return output

    # The backward pass runs each block again, so neither its mask nor its scores are kept.
    rerun = functools.partial(checkpoint, attend, use_reentrant=False, preserve_rng_state=False)
    outputs = []
    for index, block in enumerate(query.split(QUERIES_PER_BLOCK, dim=2)):
        start = index * QUERIES_PER_BLOCK
        queries = slice(start, start + block.shape[2])
        outputs.append(rerun(queries, mask.keys_for(queries), block, key, value))
    return torch.cat(outputs, dim=1), None


def _own_eager_kernel(module: nn.Module, *args: Any, **options: Any) -> Any:
    """Runs the eager attention of a layer's architecture, which knows its soft cap and sinks."""
    return sys.modules[type(module).__module__].eager_attention_forward(module, *args, **options)


AttentionInterface.register(
    IN_BLOCKS["sdpa"], functools.partial(_attention, sdpa_attention_forward)
)
AttentionInterface.register(IN_BLOCKS["eager"], functools.partial(_attention, _own_eager_kernel))
AttentionMaskInterface.register(IN_BLOCKS["sdpa"], functools.partial(_mask, sdpa_mask))
AttentionMaskInterface.register(IN_BLOCKS["eager"], functools.partial(_mask, eager_mask))
