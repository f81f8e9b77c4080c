"""The functions and classes that a job was given in memory."""
