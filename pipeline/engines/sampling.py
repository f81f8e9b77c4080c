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


def pick(logprobs: Tensor, rows: Tensor, noise: Tensor) -> Tensor:
    """Draws one token with each noise i, from the softmax of `logprobs[rows[i]]`.

    It uses Gumbel-max, so that a rounding error almost never changes the token, as it would shift
    every boundary of a cumulative sum. First a bucket of tokens is drawn and then a token in it,
    which takes 2·sqrt(vocabulary) random numbers: few enough to draw on the host, for any device.
    """
    buckets = in_buckets(logprobs)
    bucket_noise, place_noise = noise.unbind(1)
    bucket_logprobs = buckets.logsumexp(-1)[rows]
    bucket = (bucket_logprobs + bucket_noise).argmax(-1)
    place: Tensor = (buckets[rows, bucket] + place_noise).argmax(-1)
    # The token is place + bucket * width.
    return place.add_(bucket, alpha=buckets.shape[-1])


def noise_for(logprobs: Tensor, streams: Sequence[np.random.Generator]) -> Tensor:
    """Returns each stream's noise for the buckets and for the places: [streams, 2, width]."""
    noise = np.stack([stream.gumbel(size=(2, _width_of(logprobs))) for stream in streams])
    return torch.from_numpy(noise).to(logprobs.device)


def in_buckets(logprobs: Tensor) -> Tensor:
    """Lays [rows, vocabulary] out as [rows, bucket, place in the bucket]."""
    width = _width_of(logprobs)
    padding = (0, width * width - logprobs.shape[-1])
    padded = torch.nn.functional.pad(logprobs, padding, value=-torch.inf)
    return padded.view(-1, width, width)


def _width_of(logprobs: Tensor) -> int:
    return math.ceil(math.sqrt(logprobs.shape[-1]))
