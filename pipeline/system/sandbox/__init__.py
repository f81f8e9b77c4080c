"""Runs Python programs that a model wrote, apart from the worker and within limits."""
