"""Finds out whether a job fits on some GPUs, with what placement, and else what to change."""
