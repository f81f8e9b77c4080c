"""The contracts between the parts: the job file, the Arrow columns and the metrics."""
