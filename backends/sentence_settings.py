"""The settings of sentence-transformers' Transformer module: each honoured, harmless or refused."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from schemas.errors import SetupError

# In the order that the library tries them.
CONFIG_FILES = tuple(
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)

_TOKENIZER_GROUPS = ("tokenizer_args", "processor_kwargs")
_MODEL_GROUPS = ("model_args", "model_kwargs", "config_args", "config_kwargs")
_CALL_GROUPS = ("common", "text")
_HONOURED = {"max_seq_length", "do_lower_case", "modality_config", "processing_kwargs"}
# The module chain and config.json say the same, or they only choose how the library computes.
_HARMLESS = {"transformer_task", "module_output_name", "unpad_inputs", "backend"}
_HARMLESS_FOR_MODEL = {
    *("trust_remote_code", "dtype", "torch_dtype", "attn_implementation", "use_cache"),
    "add_pooling_layer",
}
# Padding is masked, and a text is cut only as a request asks.
_SIZES = {"padding", "padding_side", "pad_to_multiple_of", "truncation", "max_length"}
_HARMLESS_FOR_TOKENIZER = {"trust_remote_code", "use_fast", "padding_side"}
_NEUTRAL = {"add_special_tokens": True, "truncation_side": "right", "logits_to_keep": 1}
_OUTPUTS = ("last_hidden_state", "logits")


@dataclass(frozen=True)
class Reading:
    """How a checkpoint turns texts into tokens."""

    max_length: int | None = None
    lowers_case: bool = False
    takes_messages: bool = False
    template_options: Mapping[str, Any] = field(default_factory=dict)


def read_settings(config: Mapping[str, Any]) -> Reading:
    def group(name: str, parent: Mapping[str, Any] = config) -> Mapping[str, Any]:
        return parent.get(name) or {}

    _refuse_others(config, "", {*_HONOURED, *_HARMLESS, *_TOKENIZER_GROUPS, *_MODEL_GROUPS})
    for name in _TOKENIZER_GROUPS:
        _refuse_others(group(name), f"{name}.", {"model_max_length", *_HARMLESS_FOR_TOKENIZER})
    for name in _MODEL_GROUPS:
        _refuse_others(group(name), f"{name}.", _HARMLESS_FOR_MODEL)
    calls, modalities = group("processing_kwargs"), group("modality_config")
    for name in _CALL_GROUPS:
        _refuse_others(group(name, calls), f"processing_kwargs.{name}.", _SIZES)
    for name in ("text", "message"):
        if (output := group(name, modalities).get("method_output_name", "logits")) not in _OUTPUTS:
            raise SetupError(f"its modality_config reads `{output}`, which is not supported")
    template = group("chat_template", calls)
    lengths = (
        *(group(name, calls).get("max_length") for name in ("chat_template", *_CALL_GROUPS)),
        *(group(name).get("model_max_length") for name in _TOKENIZER_GROUPS),
        config.get("max_seq_length"),
    )
    return Reading(
        max_length=next(filter(None, lengths), None),
        lowers_case=bool(config.get("do_lower_case")),
        takes_messages="message" in modalities,
        template_options={name: template[name] for name in template.keys() - _SIZES},
    )


def _refuse_others(settings: Mapping[str, Any], path: str, known: set[str]) -> None:
    for name, value in settings.items():
        if name not in known and value not in (None, _NEUTRAL.get(name)):
            raise SetupError(f"its sentence-transformers setting {path}{name} is not supported")
