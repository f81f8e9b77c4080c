"""Loads, runs and saves a language model, on the fast path or the plain one that it must equal."""
