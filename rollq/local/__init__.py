"""Runs a job or a queue on this machine, and shows its progress."""
