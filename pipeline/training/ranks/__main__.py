"""Starts a rank, with the allocators tuned before torch is imported."""

import sys

from rollq.pipeline.system.allocators import tune_allocators

tune_allocators()

from rollq.pipeline.training.ranks.rank import main  # noqa: E402

main(*sys.argv[1:])
