"""The four stages of a step. Generate starts a batch, and each later one adds its columns."""
