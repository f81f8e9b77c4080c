"""Checks a job and copies its inputs, before it starts."""
