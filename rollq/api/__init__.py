"""The Python client of a queue, and what it returns."""
