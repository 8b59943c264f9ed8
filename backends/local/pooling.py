"""From a text's final states to one vector, as sentence-transformers' modules do it."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from backends.checkpoint import Checkpoint
from backends.sentence_modules import Module
from schemas.errors import SetupError


def _weighted_mean(states: Tensor) -> Tensor:
    weights = torch.arange(1, len(states) + 1, device=states.device, dtype=states.dtype)
    return weights @ states / weights.sum()


_MODES: dict[str, Callable[[Tensor], Tensor]] = {
    "cls": lambda states: states[0],
    "lasttoken": lambda states: states[-1],
    "max": lambda states: states.amax(0),
    "mean": lambda states: states.mean(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean": _weighted_mean,
}


class Pooling:
    """Always in float32: it is little work, and margins and vectors are then not coarse."""

    def __init__(self, modes: Sequence[str], head: nn.Module) -> None:
        if unknown := set(modes) - _MODES.keys():
            raise SetupError(f"its pooling mode {min(unknown)} is not supported")
        self._modes = [_MODES[mode] for mode in modes]
        self._head = head

    def __call__(self, texts: Sequence[Tensor]) -> Tensor:
        pooled = [torch.cat([mode(states.float()) for mode in self._modes]) for states in texts]
        vectors: Tensor = self._head(torch.stack(pooled))
        return vectors


class _Dense(nn.Module):
    def __init__(self, module: Module) -> None:
        super().__init__()
        config = module.config
        widths = config["in_features"], config["out_features"]
        self.linear = nn.Linear(*widths, bias=config.get("bias", True))
        name = config.get("activation_function", "torch.nn.Tanh")
        activation = getattr(nn, name.rpartition(".")[2], None)
        if not name.startswith("torch.") or not isinstance(activation, type):
            raise SetupError(f"{module.path} has the activation {name}, which is not torch's")
        self.activation_function = activation()
        self.residual: nn.Module | None = None
        if config.get("use_residual"):
            self.residual = nn.Identity() if len({*widths}) == 1 else nn.Linear(*widths, bias=False)

    def forward(self, vectors: Tensor) -> Tensor:
        result: Tensor = self.activation_function(self.linear(vectors))
        return result if self.residual is None else result + self.residual(vectors)


class _Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors, dim=-1)


def load_pooling(checkpoint: Checkpoint, device: torch.device) -> Pooling:
    layers = [_layer(checkpoint, module) for module in checkpoint.chain.modules[1:]]
    return Pooling(checkpoint.chain.pooling_modes, nn.Sequential(*layers).to(device))


def _layer(checkpoint: Checkpoint, module: Module) -> nn.Module:
    ends = module.config.get("module_input_name"), module.config.get("module_output_name")
    if not {*ends} <= {None, "sentence_embedding", "scores"}:
        raise SetupError(f"{module.path} works on something other than the pooled vector")
    if module.name in ("Normalize", "Dropout"):
        return _Normalize() if module.name == "Normalize" else nn.Identity()
    if module.name == "Dense":
        layer: nn.Module = _Dense(module)
    else:
        layer = nn.Sequential(OrderedDict(norm=nn.LayerNorm(module.config["dimension"])))
    layer.load_state_dict(_weights(checkpoint, module))
    return layer


def _weights(checkpoint: Checkpoint, module: Module) -> dict[str, Tensor]:
    readers: dict[str, Callable[[Path], dict[str, Tensor]]] = {
        "model.safetensors": load_file,
        "pytorch_model.bin": partial(torch.load, map_location="cpu", weights_only=True),
    }
    for name, read in readers.items():
        checkpoint.fetch(f"{module.path}/{name}")
        if (path := checkpoint.folder / module.path / name).exists():
            return read(path)
    raise SetupError(f"{module.path} has no weights, so it would be untrained")
