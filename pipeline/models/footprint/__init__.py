"""Estimates the memory that a job takes on a device, from the shapes of its models."""
