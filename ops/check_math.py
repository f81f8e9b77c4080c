"""Scores GSM8K's own solutions with `math`, as they are and with the final number changed."""

import json
from pathlib import Path

import typer

from rollq.pipeline.rewards.math_answer import MARKER, score_answer


def main(files: list[Path]) -> None:
    """Exits with 1 unless every solution in these JSONL files scores 1, and 0 once changed."""
    lines = [line for file in files for line in file.read_bytes().splitlines()]
    solutions = [json.loads(line)["answer"] for line in lines]
    accepted = 0
    rejected = 0
    for solution in solutions:
        working, _, number = solution.rpartition(MARKER)
        wrong_number = int(number.replace(",", "")) + 1
        changed = f"{working}{MARKER} {wrong_number}"
        if score_answer(solution, solution) == 1:
            accepted += 1
        if score_answer(changed, solution) == 0:
            rejected += 1
    total = len(solutions)
    print(f"Of {total} solutions, {accepted} score 1, and {rejected} score 0 once changed.")
    if accepted < total or rejected < total:
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
