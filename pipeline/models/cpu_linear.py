"""A linear layer that decodes faster on a CPU."""

from torch import Tensor, nn

# For this many rows MKL computes W·xᵀ about twice as fast as x·Wᵀ.
FEW_ROWS = range(10, 56)


class FewRowsLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if not input.is_cpu or input.numel() // self.in_features not in FEW_ROWS:
            return super().forward(input)
        product = (self.weight @ input.reshape(-1, self.in_features).T).T.contiguous()
        output = product if self.bias is None else product + self.bias.to(product.dtype)
        return output.view(*input.shape[:-1], -1)


def speed_up_linear_layers(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.is_cpu:
            module.__class__ = FewRowsLinear
