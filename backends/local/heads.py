"""A trained decision head in the place of a model's own, so that the engine runs it unchanged."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import nn
from transformers import PreTrainedModel

from backends.checkpoint import Checkpoint
from schemas.errors import SetupError


def headless(checkpoint: Checkpoint) -> dict[str, Any]:
    """Keywords to load a backbone that has no head. Tied to the embeddings, none is missed."""
    config = copy.deepcopy(checkpoint.config)
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = True
    return {"config": config}


def with_head(load: Callable[[], PreTrainedModel], path: Path) -> PreTrainedModel:
    if not path.exists():
        raise SetupError(f"it has no {path.name}")
    model, weight = load(), load_file(path)["weight"]
    codes, width = weight.shape
    if width != (hidden := model.config.get_text_config().hidden_size):
        raise SetupError(f"{path.name} is {width} wide, but the model's states are {hidden}")
    head = nn.Linear(width, codes, bias=False, device="meta")
    head.weight = nn.Parameter(weight.to(model.device, model.dtype), requires_grad=False)
    model.set_output_embeddings(head)
    return model
