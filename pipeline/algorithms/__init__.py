"""The algorithms, each of which turns a step's rollouts into a loss."""
