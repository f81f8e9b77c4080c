"""Runs the `rollq` command as `python -m rollq`."""

from rollq.cli import main

main()
