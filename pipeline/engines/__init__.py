"""The engines, which sample responses: token ids in, token ids out."""
