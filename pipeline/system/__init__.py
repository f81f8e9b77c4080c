"""Deals with the machine: child processes, memory, GPUs and users' code."""
