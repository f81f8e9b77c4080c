"""Scores GSM8K's own solutions with `math`, as they are and with the final number changed."""

import json
from pathlib import Path

import typer

from rollq.pipeline.rewards.math_answer import MARKER, score_answer


def main(files: list[Path]) -> None:
    solutions = [json.loads(line)["answer"] for f in files for line in f.read_bytes().splitlines()]
    right = wrong = 0
    for solution in solutions:
        working, _, number = solution.rpartition(MARKER)
        changed = f"{working}{MARKER} {int(number.replace(',', '')) + 1}"
        right += score_answer(solution, solution) == 1
        wrong += score_answer(changed, solution) == 0
    print(f"Of {len(solutions)} solutions, {right} score 1, and {wrong} score 0 once changed.")
    raise typer.Exit(int(not right == wrong == len(solutions)))


if __name__ == "__main__":
    typer.run(main)
