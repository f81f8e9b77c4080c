"""Keeps each job's state and batches, in Redis or in memory."""
