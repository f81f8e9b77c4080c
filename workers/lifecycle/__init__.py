"""Submits, branches, archives and exports a job."""
