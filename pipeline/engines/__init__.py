"""Engines sample responses: token ids in, token ids out."""
