"""Reads and writes a model's weights: checkpoints, versions and adapters."""
