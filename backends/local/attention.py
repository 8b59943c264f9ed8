"""The one attention function that we register with transformers.

A model runs on a flat, unpadded batch shaped (1, tokens), and is handed an `attend` keyword that
knows which tokens belong together. transformers passes it down to every attention layer.
"""

from typing import Any, Protocol

from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from backends.local.ops import AttentionOptions, HeadShape, Ops, Planner

FLAT_ATTENTION = "logitgate"

# Passed along by models, but without effect on inference.
_IDLE_KEYWORDS = frozenset(
    {
        "deterministic",
        "dropout",
        "is_causal",
        "logits_to_keep",
        "output_attentions",
        "output_hidden_states",
        "output_router_logits",
        "position_ids",
        "return_dict",
        "use_cache",
    }
)


class NotFlatError(Exception):
    """The model does something that a flat batch would get wrong."""


class Attend(Protocol):
    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        """Each is shaped (tokens, heads, size)."""


class PlannedAttention:
    """Serves one pass of transformers' layers, whose heads need not all be grouped alike."""

    def __init__(self, ops: Ops, planner: Planner) -> None:
        self._ops, self._planner = ops, planner

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        ops, plan = self._ops, self._planner(HeadShape.of(query, key, value))
        queries, keys, values = (ops.array(each.to(key.dtype)) for each in (query, key, value))
        return ops.tensor(ops.attend(queries, keys, values, plan, options)).to(query.dtype)


def _flat_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attend: Attend | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if attend is None:
        raise NotFlatError("its layers don't pass keywords on to attention")
    if attention_mask is not None:
        raise NotFlatError("it builds its own attention mask")
    for name, setting in others.items():
        if setting is not None and name not in _IDLE_KEYWORDS:
            raise NotFlatError(f"its attention takes `{name}`")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    options = AttentionOptions(scale, sliding_window, softcap)
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
    return attend(query, key, value, options).unsqueeze(0), None


AttentionInterface.register(FLAT_ATTENTION, _flat_attention)


def set_text_attention(model: PreTrainedModel, name: str) -> None:
    """Leaves a vision tower as it is."""
    is_composite = model.config.get_text_config() is not model.config
    model.set_attn_implementation({"text_config": name} if is_composite else name)
