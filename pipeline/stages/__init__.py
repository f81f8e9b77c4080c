"""The four stages: each a function from a batch to that batch with its columns added."""
