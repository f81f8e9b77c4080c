"""Makes the job that evaluates a job file, a model or a kept step, and trains nothing."""
