"""Runs a model over a prefix tree of rollouts, with no padding."""
