"""Starts the real servers, workers and browser that tests use."""
