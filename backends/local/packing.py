"""A pass over a plain model on a CPU: linear layers with their weights packed once for oneDNN."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

# Layers that read the same input, and so can be one wider multiplication.
_SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("gate_proj", "up_proj"),
)


class PackedLinear(nn.Module):
    """The concatenated outputs of one or more linear layers."""

    def __init__(self, layers: Sequence[nn.Linear | Conv1D]) -> None:
        super().__init__()
        weights = [each.weight.T if isinstance(each, Conv1D) else each.weight for each in layers]
        biases: list[Tensor] = [each.bias for each in layers if each.bias is not None]
        self.widths = [len(weight) for weight in weights]
        self._weight = torch.ops.mkldnn._reorder_linear_weight(torch.cat(weights), 16)
        self._bias = torch.cat(biases) if biases else None

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise.default(
            inputs, self._weight, self._bias, "none", [], ""
        )
        return outputs


class _SharedProduct:
    """Computes all the siblings' outputs when the first of them is asked."""

    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        self._linear = PackedLinear(layers)
        self._inputs: Tensor | None = None
        self._unclaimed: dict[int, Tensor] = {}

    def claim(self, inputs: Tensor, index: int) -> Tensor:
        if inputs is not self._inputs or index not in self._unclaimed:
            outputs = self._linear.forward(inputs).split_with_sizes(self._linear.widths, -1)
            self._inputs, self._unclaimed = inputs, dict(enumerate(outputs))
        if len(self._unclaimed) == 1:
            self._inputs = None
        return self._unclaimed.pop(index)


class _Sibling(nn.Module):
    def __init__(self, product: _SharedProduct, index: int) -> None:
        super().__init__()
        self._product = product
        self._index = index

    def forward(self, inputs: Tensor) -> Tensor:
        return self._product.claim(inputs, self._index)


def can_pack(device: torch.device, dtype: torch.dtype) -> bool:
    # Other builds lack these operators, or have oneDNN kernels that were never timed here.
    if device.type != "cpu" or torch.cpu.get_capabilities()["architecture"] != "x86_64":
        return False
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return dtype == torch.float32


def pack_linear_layers(model: nn.Module, spare: Sequence[nn.Module] = ()) -> None:
    """Changes the model in place. Code that reads a replaced layer's `weight` then fails."""
    for names in _SIBLINGS:
        for parent in _parents(model, spare):
            layers = [getattr(parent, name, None) for name in names]
            linears = [layer for layer in layers if type(layer) is nn.Linear]
            kinds = {(layer.in_features, layer.bias is None) for layer in linears}
            if len(linears) == len(names) and len(kinds) == 1:
                product = _SharedProduct(linears)
                for index, name in enumerate(names):
                    setattr(parent, name, _Sibling(product, index))
    for parent in _parents(model, spare):
        for name, layer in parent.named_children():
            # Exact types: a subclass may do more than multiply.
            if (type(layer) is nn.Linear or type(layer) is Conv1D) and layer not in spare:
                setattr(parent, name, PackedLinear([layer]))
    leave_checkpoint(model)


def is_stock(model: nn.Module, families: Sequence[str]) -> bool:
    """By its class, since a remote one may give the same name to other arithmetic."""
    modules = [f"transformers.models.{name}.modeling_{name}" for name in families]
    return type(model).__module__ in modules


def leave_checkpoint(model: nn.Module) -> None:
    """What a pass has left points into the mapped file, and would keep all of it in memory."""
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.clone()


def _parents(model: nn.Module, spare: Sequence[nn.Module]) -> list[nn.Module]:
    spared = {module for part in spare for module in part.modules()}
    return [each for each in model.modules() if any(each.children()) and each not in spared]
