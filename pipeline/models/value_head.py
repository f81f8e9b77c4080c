"""PPO's critic: a value for each token, from the policy's last hidden state."""

import torch
from torch import Tensor, nn


class ValueHead(nn.Module):
    """A linear map from normalised hidden states, [tokens, width], to values, [tokens]."""

    def __init__(self, width: int) -> None:
        super().__init__()
        # Zeros: the first advantages are then the rewards' own, with no noise and no seed.
        self.weight = nn.Parameter(torch.zeros(width))
        self.bias = nn.Parameter(torch.zeros(()))

    def forward(self, hidden: Tensor) -> Tensor:
        # Normalised, so that one learning rate suits models whose states differ in size.
        features = nn.functional.rms_norm(hidden.float(), self.weight.shape)
        # Not a matmul, which autocast would round to bfloat16.
        return (features * self.weight).sum(-1) + self.bias
