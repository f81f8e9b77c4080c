"""A linear layer that decodes faster on a CPU."""

from torch import Tensor, nn

# For this many rows MKL computes W·xᵀ up to twice as fast as x·Wᵀ.
FEW_ROWS = range(2, 65)
# MKL takes rows this many at a time, and more than half a tile is slower than a whole one.
TILE = 16


class FewRowsLinear(nn.Linear):
    """A linear layer that multiplies the other way round when it has few rows on a CPU."""

    def forward(self, input: Tensor) -> Tensor:
        count = input.numel() // self.in_features
        if not input.is_cpu or count not in FEW_ROWS:
            return super().forward(input)
        rows = input.reshape(count, -1)
        if count % TILE > TILE // 2:
            rows_to_fill_tile = -count % TILE
            rows = nn.functional.pad(rows, (0, 0, 0, rows_to_fill_tile))
        product = (self.weight @ rows.T).T[:count].contiguous()
        output = product if self.bias is None else product + self.bias.to(product.dtype)
        return output.view(*input.shape[:-1], -1)


def speed_up_linear_layers(model: nn.Module) -> None:
    """Turns each plain linear layer on the CPU into a `FewRowsLinear`, in place."""
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.is_cpu:
            module.__class__ = FewRowsLinear
