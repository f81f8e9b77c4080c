"""Draws next tokens, each from its own rollout's random stream."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def keep_likeliest(logprobs: Tensor, top_k: int, top_p: float) -> Tensor:
    """Sets to -inf what top-k and then top-p rule out of [rows, vocabulary]. The rest stays."""
    vocabulary = logprobs.shape[-1]
    count = min(top_k or vocabulary, vocabulary)
    if count == vocabulary and top_p == 1:
        return logprobs
    likeliest, tokens = logprobs.topk(count)
    if top_p < 1:
        probabilities = likeliest.softmax(-1)
        mass_of_likelier = probabilities.cumsum(-1) - probabilities
        likeliest = likeliest.masked_fill(mass_of_likelier >= top_p, -torch.inf)
    return torch.full_like(logprobs, -torch.inf).scatter_(-1, tokens, likeliest)


def draw(logprobs: Tensor, rows: Tensor, streams: Sequence[np.random.Generator]) -> Tensor:
    """Draws one token with each stream i, from the softmax of `logprobs[rows[i]]`.

    It uses Gumbel-max, so that a rounding error almost never changes the token, as it would shift
    every boundary of a cumulative sum. First a bucket of tokens is drawn and then a token in it,
    which takes 2·sqrt(vocabulary) random numbers: few enough to draw on the host, for any device.
    """
    vocabulary = logprobs.shape[-1]
    width = math.ceil(math.sqrt(vocabulary))
    padded = torch.nn.functional.pad(logprobs, (0, width * width - vocabulary), value=-torch.inf)
    # [rows of logprobs, bucket, place in the bucket]
    buckets = padded.unflatten(-1, (width, width))
    noise = np.stack([stream.gumbel(size=(2, width)) for stream in streams])
    # Each is [streams, width].
    bucket_noise, place_noise = torch.from_numpy(noise).to(logprobs.device).unbind(1)
    bucket_logprobs = buckets.logsumexp(-1)[rows]
    bucket = (bucket_logprobs + bucket_noise).argmax(-1)
    place: Tensor = (buckets[rows, bucket] + place_noise).argmax(-1)
    # The token is place + bucket * width.
    return place.add_(bucket, alpha=width)
