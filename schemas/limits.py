"""Sizes beyond which an input is refused at once. Each is far above real use."""

MAX_ROW_BYTES = 32 * 2**20
MAX_NESTING = 64
MAX_JOB_FILE_BYTES = 2**20
# With YAML's aliases written out, by which a few lines can stand for billions.
MAX_JOB_FILE_VALUES = 100_000
