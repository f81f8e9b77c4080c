"""Runs a job's optimiser, in this process or on ranks, and checkpoints it."""
