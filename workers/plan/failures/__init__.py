"""What becomes of a failed attempt, and how workers agree on whose fault it was."""
