"""Finds the draws that rounding could have decided, which depends on the rows decoded together."""

import torch
from torch import Tensor

from rollq.pipeline.engines.interface import Sampling
from rollq.pipeline.engines.sampling import in_buckets, keep_likeliest

# Several times what other rows change a float32 logit by.
ROUNDING = 2.5e-4


def close_calls(
    logprobs: Tensor, sampling: Sampling, rows: Tensor, noise: Tensor, tokens: Tensor
) -> Tensor:
    """Returns whether each of `pick`'s tokens might be another if the logits were rounded apart.

    A draw is sure if its bucket and then its token win even with the fewest tokens that top-k and
    top-p could keep, against rivals with the most.
    """
    margin = 2 * ROUNDING / min(sampling.temperature, 1)
    fewest, most = _bounds_of_kept(logprobs, sampling, margin)
    own = in_buckets(fewest)
    rivals = own if most is fewest else in_buckets(most)
    own_sums = own.logsumexp(-1)
    rival_sums = own_sums if rivals is own else rivals.logsumexp(-1)
    bucket_noise, place_noise = noise.unbind(1)
    width = own.shape[-1]
    bucket = tokens // width
    bucket_lead = _lead(own_sums[rows] + bucket_noise, rival_sums[rows] + bucket_noise, bucket)
    place_lead = _lead(
        own[rows, bucket] + place_noise, rivals[rows, bucket] + place_noise, tokens % width
    )
    # Not `<=`: a token that may not be kept at all, and has no rival, leads by NaN.
    return ~(torch.minimum(bucket_lead, place_lead) > margin)


def _bounds_of_kept(logprobs: Tensor, sampling: Sampling, margin: float) -> tuple[Tensor, Tensor]:
    """Returns the log-probs of the tokens that are surely kept, and of those that may be."""
    top_k = sampling.top_k
    top_p = sampling.top_p
    if not top_k and top_p == 1:
        return logprobs, logprobs
    doubt = 0.0 if top_p == 1 else margin * top_p
    is_in_fewest = keep_likeliest(logprobs, top_k, top_p - doubt).isfinite()
    is_in_most = keep_likeliest(logprobs, top_k, min(1, top_p + doubt)).isfinite()
    best_dropped = logprobs.masked_fill(is_in_fewest, -torch.inf).amax(-1, keepdim=True)
    worst_kept = logprobs.masked_fill(~is_in_most, torch.inf).amin(-1, keepdim=True)
    return (
        logprobs.masked_fill(logprobs <= best_dropped + margin, -torch.inf),
        logprobs.masked_fill(logprobs < worst_kept - margin, -torch.inf),
    )


def _lead(own: Tensor, rivals: Tensor, winners: Tensor) -> Tensor:
    """Returns by how much each row's winner in `own` is ahead of the best other in `rivals`."""
    column = winners[:, None]
    best_rival = rivals.scatter(-1, column, -torch.inf).amax(-1)
    return own.gather(-1, column)[:, 0] - best_rival
