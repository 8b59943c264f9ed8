"""A few rows in the place of a model's own head, so that the engine runs it unchanged."""

import copy
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from schemas.errors import SetupError

Load = Callable[[], PreTrainedModel]


class _Rows(nn.Module):
    """In float32: in half precision, logits near 20 would come in steps of an eighth."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self._weight, self._bias = weight.float(), None if bias is None else bias.float()

    def forward(self, states: Tensor) -> Tensor:
        return nn.functional.linear(states.float(), self._weight, self._bias)


def headless(config: PreTrainedConfig) -> PreTrainedConfig:
    """For a backbone that was saved with no head. Tied to the embeddings, none is missed."""
    tied = copy.deepcopy(config)
    tied.tie_word_embeddings = tied.get_text_config().tie_word_embeddings = True
    return tied


def with_trained_head(load: Load, path: Path) -> PreTrainedModel:
    if not path.exists():
        raise SetupError(f"it has no {path.name}")
    model, weight = load(), load_file(path)["weight"]
    if (width := weight.shape[1]) != (hidden := model.config.get_text_config().hidden_size):
        raise SetupError(f"{path.name} is {width} wide, but the model's states are {hidden}")
    model.set_output_embeddings(_Rows(weight.to(model.device)))
    return model


def with_answers_only(load: Load, no: int | None, yes: int) -> PreTrainedModel:
    """Token 0 is then no, and token 1 yes. Without a token for no, its logit is 0."""
    model = load()
    head = model.get_output_embeddings()

    def rows(table: Tensor) -> Tensor:
        return torch.stack([torch.zeros_like(table[yes]) if no is None else table[no], table[yes]])

    model.set_output_embeddings(
        _Rows(rows(head.weight), None if head.bias is None else rows(head.bias))
    )
    return model
