"""The shape of the tree. import-linter checks its layers."""

from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
TOP_FOLDERS = ("rollq", "workers", "pipeline", "schemas", "ops", "tests")
MOST_FILES = 20


def test_no_folder_holds_more_than_20_source_files():
    counts = Counter(file.parent for top in TOP_FOLDERS for file in (ROOT / top).rglob("*.py"))
    assert ROOT / "workers/plan" in counts
    assert {folder: count for folder, count in counts.items() if count > MOST_FILES} == {}
