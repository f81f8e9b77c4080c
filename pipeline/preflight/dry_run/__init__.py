"""What `rollq check` finds out about a job, without the policy's weights."""
