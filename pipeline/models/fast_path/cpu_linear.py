"""A linear layer that decodes faster on a CPU."""

from torch import Tensor, nn

# For this many rows MKL computes W·xᵀ up to twice as fast as x·Wᵀ.
FEW_ROWS = range(2, 65)
# It takes them this many at a time, and more than half a tile is slower than a whole one.
TILE = 16


class FewRowsLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        count = input.numel() // self.in_features
        if not input.is_cpu or count not in FEW_ROWS:
            return super().forward(input)
        rows = input.reshape(count, -1)
        if count % TILE > TILE // 2:
            rows = nn.functional.pad(rows, (0, 0, 0, -count % TILE))
        product = (self.weight @ rows.T).T[:count].contiguous()
        output = product if self.bias is None else product + self.bias.to(product.dtype)
        return output.view(*input.shape[:-1], -1)


def speed_up_linear_layers(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.is_cpu:
            module.__class__ = FewRowsLinear
