"""Keeps each job's files: inputs, rollouts, versions and checkpoints."""
