"""Computes the statistics of steps and evaluations, and warns of what they show."""
