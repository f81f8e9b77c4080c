"""Claims a unit, runs its stage and commits the result."""
