"""The one attention function that we register with transformers.

A model runs on a flat, unpadded batch shaped (1, tokens), and is handed an `attend` keyword that
knows which tokens belong together. transformers passes it down to every attention layer.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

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


@dataclass(frozen=True, slots=True)
class AttentionOptions:
    scale: float
    window: int | None = None
    softcap: float | None = None


class Attend(Protocol):
    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        """Takes (heads, tokens, size) and returns (tokens, heads, size)."""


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
    return attend(query[0], key[0], value[0], options).unsqueeze(0), None


AttentionInterface.register(FLAT_ATTENTION, _flat_attention)


def set_text_attention(model: PreTrainedModel, name: str) -> None:
    """Leaves a vision tower as it is."""
    is_composite = model.config.get_text_config() is not model.config
    model.set_attn_implementation({"text_config": name} if is_composite else name)


def dense_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, options: AttentionOptions
) -> Tensor:
    """bmm, softmax, bmm: on a CPU in bfloat16, much faster than torch's fused attention.

    Shapes are those of `Attend`; `bias` is (queries, keys), and -inf where a key is hidden.
    """
    heads, rows, size = query.shape
    # The query heads that share a key head become extra rows, so no key is repeated.
    scores = torch.bmm(query.reshape(len(key), -1, size), key.mT)
    by_head, scale = scores.view(heads, rows, -1), options.scale
    if options.softcap:
        by_head.mul_(scale / options.softcap).tanh_()
        scale = options.softcap
    if bias is None:
        by_head.mul_(scale)
    else:
        torch.add(bias, by_head, alpha=scale, out=by_head)
    return torch.bmm(scores.softmax(-1), value).view(heads, rows, -1).transpose(0, 1)
