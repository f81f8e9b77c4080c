"""A real worker whose model does no arithmetic. It prints when its threads were kept waiting."""

import os
import sys
import threading
import time
from collections.abc import Sequence

import numpy as np
import torch

from rollq.cli import main
from rollq.pipeline.engines.interface import Request, Response
from rollq.pipeline.engines.transformers_engine import TransformersEngine
from rollq.pipeline.models.fast_path.policy import FastPolicy
from rollq.pipeline.models.policy import Head, TokenScores
from rollq.pipeline.models.tokens import Tokens

# The ids that responses are made of.
WORDS = range(100, 5000)
WAKE_SECONDS = 0.01


def take(engine: TransformersEngine) -> dict[Request, Response]:
    """Gives each request a random response of the greatest length."""
    responses = {}
    while engine._waiting:
        request = engine._waiting.popleft()
        stream = np.random.default_rng(request.seed)
        ids = stream.integers(WORDS.start, WORDS.stop, request.max_new_tokens, dtype=np.int32)
        responses[request] = Response(ids, -stream.random(len(ids), dtype=np.float32), "length")
    return responses


def score(
    policy: FastPolicy,
    rollouts: Sequence[Tokens],
    temperature: float,
    entropy: bool = False,
    head: Head | None = None,
) -> TokenScores:
    """Gives scores that have a gradient, and that compress as badly as real ones."""
    # Not the embedding, whose gradient is hidden during a pass: each would seem to be the first.
    *_, last = policy.model.parameters()
    weight = last.flatten()[0].float()
    noise = torch.rand(sum(len(rollout.response_ids) for rollout in rollouts))
    return TokenScores(weight - noise, noise if entropy else None, noise + weight if head else None)


def print_waits() -> None:
    """Prints the end and the length of each wait beyond a sleep: for the GIL, or for a core."""
    while True:
        started = time.monotonic()
        time.sleep(WAKE_SECONDS)
        waited = time.monotonic() - started - WAKE_SECONDS
        if waited > WAKE_SECONDS:
            # In one write, as all workers share the file.
            os.write(1, f"{time.time()} {waited}\n".encode())


if __name__ == "__main__":
    TransformersEngine.take = take
    FastPolicy.score = score
    FastPolicy.values = lambda policy, rollouts, head: (
        score(policy, rollouts, 1.0, head=head).values
    )
    threading.Thread(target=print_waits, daemon=True).start()
    sys.argv = ["rollq", "worker", "start", "--threads", "1", "--stages", sys.argv[1]]
    main()
