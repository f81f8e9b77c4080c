"""A job's state, and the rules by which it changes. Nothing here does I/O."""
