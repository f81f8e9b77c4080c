"""Copies what a job has committed to MLflow."""
