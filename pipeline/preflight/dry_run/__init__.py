"""Finds out what `rollq check` shows about a job, without the policy's weights."""
