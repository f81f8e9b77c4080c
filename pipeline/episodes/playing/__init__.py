"""What runs in an episode's own process: the user's tools, environment or agent."""
