"""The sections of a job file, each with the help for its keys."""
