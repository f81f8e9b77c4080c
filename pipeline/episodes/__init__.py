"""Episodes: rollouts of several turns, with tools, an environment or an agent."""
