"""`python -m ops.chaos`, which `make chaos` runs."""

import typer

from ops.chaos.run import main

typer.run(main)
