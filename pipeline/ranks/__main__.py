import sys

from rollq.pipeline.collector import collect_less_often

collect_less_often()

from rollq.pipeline.ranks.rank import main  # noqa: E402

main(*sys.argv[1:])
