from transformers import PreTrainedConfig


def long_rope_threshold(config: PreTrainedConfig) -> int | None:
    """The length past which LongRoPE encodes every position anew, earlier ones included.

    Dynamic RoPE needs no such care: it only changes past the context that we serve.
    """
    parameters = getattr(config.get_text_config(), "rope_parameters", None) or {}
    for each in (parameters, *parameters.values()):
        if isinstance(each, dict) and each.get("rope_type") == "longrope":
            return int(each["original_max_position_embeddings"])
    return None
