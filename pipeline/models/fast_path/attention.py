"""Hands the attention of a transformers layer to the layout that the model was called with."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from rollq.pipeline.models.fast_path.kernels.block import Scoring

# The name under which transformers knows `_attention`.
FAST_ATTENTION = "rollq"


class Layout(Protocol):
    """An arrangement of tokens in one sequence, which knows the keys that each query sees."""

    def attend(
        self,
        layer: nn.Module,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scoring: Scoring,
        sinks: Tensor | None,
    ) -> Tensor:
        """Computes one layer's attention. `q`, `k`, `v` and the result are [tokens, heads, dim].

        `k` and `v` may have fewer heads than `q`. `sinks` has one more score for each head of `q`,
        which takes its share of the softmax and has no value.
        """


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    layout: Layout,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    """Computes attention for a transformers layer, over the layout that the model was given.

    It takes tensors of [1, heads, tokens, dim], and returns [1, tokens, heads, dim].
    """
    # Under autocast a rotary embedding or a norm may leave its result in float32.
    device = value.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    q, k, v = (
        tensor.squeeze(0).transpose(0, 1).to(dtype).contiguous() for tensor in (query, key, value)
    )
    scoring = Scoring(scaling, sliding_window, softcap)
    return layout.attend(module, q, k, v, scoring, s_aux)[None], None


AttentionInterface.register(FAST_ATTENTION, _attention)
