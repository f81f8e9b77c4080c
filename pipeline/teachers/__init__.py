"""The teachers of a distillation, which give a log-prob to each token that the policy sampled."""
