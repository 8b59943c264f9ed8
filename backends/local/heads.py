"""Stand-ins for a model's last layer. In half precision, logits near 20 come in steps of 1/8."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import cast

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from schemas.errors import SetupError

Load = Callable[[], PreTrainedModel]


class _Rows(nn.Module):
    """A head of a few rows, in float32."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self._weight, self._bias = weight.float(), None if bias is None else bias.float()

    def forward(self, states: Tensor) -> Tensor:
        return nn.functional.linear(states.float(), self._weight, self._bias)


class WatchedHead(nn.Module):
    """A whole head that keeps its last input, so that single logits can be redone in float32."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.linear, self.weight, self.bias = linear, linear.weight, linear.bias
        self.states = torch.empty(0)

    def forward(self, states: Tensor) -> Tensor:
        self.states = states.flatten(0, -2)
        logits: Tensor = self.linear(states)
        return logits

    def exact(self, states: Tensor, tokens: Tensor) -> Tensor:
        """The logit of each token, from the row of `states` in the same place."""
        logits = torch.linalg.vecdot(states.float(), self.weight[tokens].float())
        return cast(Tensor, logits if self.bias is None else logits + self.bias[tokens])


def with_watched_head(load: Load) -> PreTrainedModel:
    model = load()
    if model.dtype != torch.float32 and type(head := model.get_output_embeddings()) is nn.Linear:
        model.set_output_embeddings(WatchedHead(head))
    return model


def watched_head(model: PreTrainedModel) -> WatchedHead | None:
    head = model.get_output_embeddings()
    return head if isinstance(head, WatchedHead) else None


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
