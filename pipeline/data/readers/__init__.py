"""Reads users' data files into rows."""
