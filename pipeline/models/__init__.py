"""Runs a language model: the fast path, and the plain one that it must equal."""
