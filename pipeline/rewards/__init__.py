"""Scores responses, in child processes that can be killed."""
