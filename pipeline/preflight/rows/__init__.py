"""Reads, checks and stores a job's rows, with no tokenizer."""
