"""An algorithm turns a step's rollouts into a loss."""
