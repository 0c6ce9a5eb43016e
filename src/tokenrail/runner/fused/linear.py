"""A linear layer of torch's on the CPU kernels' panels, for a model's vision tower."""

import numpy as np
import torch

from tokenrail.kernels.cpu import row_steps, steps
from tokenrail.kernels.cpu.formats import BLOCK
from tokenrail.kernels.cpu.matmul import STORE, TILE_BYTES
from tokenrail.kernels.cpu.steps import NORMED, PROJECTED, ROUNDED
from tokenrail.kernels.cpu.threads import current_pool
from tokenrail.weights.decoder import Linear
from tokenrail.weights.kernel_weights import PackedSteps
from tokenrail.weights.program import Product, Step
from tokenrail.weights.stored import in_memory


class PanelLinear(torch.nn.Module):
    def __init__(self, layer: torch.nn.Linear, quantization: str | None) -> None:
        super().__init__()
        bias = None if layer.bias is None else layer.bias.detach().float().numpy()
        # In the role of a head it keeps 8 bits, as a tower loses much by 4.
        product = Product([Linear(in_memory(layer.weight), bias)], "head")
        settings = {"source": NORMED, "matrix": product, "out": PROJECTED, "mode": STORE}
        self._packed = PackedSteps([Step(row_steps.multiply, settings, False)], [], quantization)
        self._inputs, self._outputs = layer.in_features, layer.out_features
        self._width = product.columns[-1]

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        source = inputs.reshape(inputs.shape[:-1].numel(), self._inputs).float().contiguous()
        launcher, threads = current_pool()
        out, room = (
            source.new_empty(len(source), self._width),
            source.new_empty(threads, TILE_BYTES),
        )
        buffers = {NORMED: source, PROJECTED: out, ROUNDED: torch.empty_like(source)}
        table = np.zeros(len(steps.BUFFERS), np.int64)
        table[list(buffers)] = [each.data_ptr() for each in buffers.values()]
        this = np.zeros(1, steps.PASS)
        this["launcher"], this["threads"], this["room"] = launcher, threads, room.data_ptr()
        this["buffers"], this["rows"] = table.ctypes.data, len(source)
        steps.run(self._packed.steps, this)
        return out[:, : self._outputs].reshape(*inputs.shape[:-1], -1).to(inputs.dtype)


def put_on_panels(module: torch.nn.Module, quantization: str | None) -> None:
    """Replace each plain linear layer in `module` that the kernels can take."""
    for name, child in module.named_children():
        if type(child) is torch.nn.Linear and child.in_features % BLOCK == 0:
            setattr(module, name, PanelLinear(child, quantization))
        else:
            put_on_panels(child, quantization)
