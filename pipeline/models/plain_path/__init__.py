"""Runs any causal model through its own forward pass."""
