import sys

from rollq.pipeline.allocators import tune_allocators

tune_allocators()

from rollq.pipeline.ranks.rank import main  # noqa: E402

main(*sys.argv[1:])
