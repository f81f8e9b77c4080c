"""Follows a job from Python: the numbers of each step, and its display in a notebook."""
