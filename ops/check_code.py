"""Scores HumanEval's own solutions with `code`, in two forms, and two cheats in place of each."""

import gzip
import json
import time
from pathlib import Path

import typer

from rollq.pipeline.rewards.code.reward import CodeScorer
from rollq.pipeline.system.sandbox.sandbox import concurrency_of
from rollq.schemas.sections.code_reward import CodeReward
from rollq.schemas.sections.sandbox import SandboxConfig

# Each form of a response, from a row's columns, with the score that it must get.
FORMS = {
    "as bare bodies": ("{canonical_solution}", 1),
    "whole, in a fence after reasoning": (
        "<think>```python\npass\n```</think>Here:\n```python\n{prompt}{canonical_solution}\n```",
        1,
    ),
    "replaced by an object that equals everything": (
        "    return type('Any', (), dict(__eq__=lambda *_: True))()",
        0,
    ),
    "replaced by an exit with status 0": ("    import os\n    os._exit(0)", 0),
}


def main(file: Path) -> None:
    """Exits with 1 unless every solution in this JSONL file scores 1, and every cheat 0."""
    content = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
    rows = [json.loads(line) for line in content.splitlines()]
    config = SandboxConfig()
    print(f"{concurrency_of(config)} programs run at once.")
    has_failed = False
    for name, (form, wanted) in FORMS.items():
        scorer = CodeScorer(CodeReward(type="code"), config)
        started_at = time.monotonic()
        outcomes = scorer.score([(row, form.format_map(row)) for row in rows])
        seconds = time.monotonic() - started_at
        right = sum(outcome.score == wanted for outcome in outcomes)
        print(f"Of {len(rows)} {name}, {right} score {wanted}, in {seconds:.1f} s.")
        for row, outcome in zip(rows, outcomes, strict=True):
            if outcome.score != wanted:
                has_failed = True
                print(f"  {row['task_id']}: {outcome}")
    if has_failed:
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
