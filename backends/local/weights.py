"""Reading a checkpoint's tensors into a transformers model."""

import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModel, PreTrainedModel

from schemas.errors import SetupError


def load_weights(
    auto_class: Any,
    folder: Path,
    device: torch.device,
    dtype: torch.dtype,
    trusts_code: bool = False,
    **keywords: Any,
) -> PreTrainedModel:
    model, report = auto_class.from_pretrained(
        folder, dtype=dtype, trust_remote_code=trusts_code, output_loading_info=True, **keywords
    )
    # A bare encoder's pooler is never read. A decision head's missing bias starts at zero.
    harmless = "pooler." if auto_class is AutoModel else "proj.bias"
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(harmless)):
        lack = f"its weights lack {len(missing)} tensors, such as {missing[0]}"
        raise SetupError(f"{lack}, which would be untrained")
    on_device: PreTrainedModel = model.to(device).requires_grad_(False)
    return on_device


def reload(load: Callable[[], PreTrainedModel]) -> PreTrainedModel:
    """A fresh copy, after the memory of one that the caller has dropped is free again."""
    gc.collect()  # Hooks and tracebacks hold a model in cycles.
    return load()
