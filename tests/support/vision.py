"""Tiny random vision models of real architectures, saved with their processors."""

import base64
import json
from io import BytesIO

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file
from tokenizers import pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForImageTextToText,
    CLIPImageProcessorPil,
    Gemma3ImageProcessorPil,
    Gemma3Processor,
    LlavaProcessor,
    Qwen2Tokenizer,
    Qwen2VLImageProcessorPil,
)

from tests.support.models import FAMILIES, SHAPE, real_template

CONTROL = [
    *("<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"),
    *("<|video_pad|>", "<start_of_turn>", "<end_of_turn>", "<start_of_image>", "<end_of_image>"),
    "<image>",
]
ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
QWEN_TOWER = {
    **{"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2},
    **{"out_hidden_size": 32, "patch_size": 8, "num_position_embeddings": 16},
    "initializer_range": 0.3,
}
CLIP_TOWER = {
    **{"num_hidden_layers": 2, "hidden_size": 16, "intermediate_size": 16},
    **{"num_attention_heads": 2, "image_size": 32, "patch_size": 8},
}


def small_tokenizer(template, **options):
    """Bytes, and a few merges so that a text's tokens depend on what lies beside it."""
    merges = [("Ċ", "Ċ"), (".", "ĊĊ"), (":", "Ċ"), (":", "ĊĊ"), ("A", "A"), ("A", "B")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    vocab = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = Qwen2Tokenizer(vocab=vocab, merges=merges, eos_token="<|im_end|>", **options)
    tokenizer.add_tokens(CONTROL, special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = template and real_template(template)
    return tokenizer


def text_config(tokenizer, family="llama", **changes):
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 4096}
    return (
        SHAPE
        | FAMILIES.get(family, {})
        | sizes
        | {"eos_token_id": tokenizer.eos_token_id}
        | changes
    )


def save_vision(folder, family, auto_class=AutoModelForImageTextToText):
    torch.manual_seed(0)
    fields = {"gemma3": _gemma, "llava": _llava}.get(family, _qwen)(folder, family)
    model = auto_class.from_config(AutoConfig.for_model(family, **fields))
    if family == "gemma3":  # It starts at zero, where no image would matter.
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    model.save_pretrained(folder)
    return str(folder)


def _qwen(folder, family):
    tokenizer = small_tokenizer("qwen3_5_think" if family == "qwen3_5" else "qwen3_vl")
    tokenizer.save_pretrained(folder)
    sizes = {"shortest_edge": 16**2, "longest_edge": 96**2}
    Qwen2VLImageProcessorPil(size=sizes, patch_size=8).save_pretrained(folder)
    rope = ROPE | {"partial_rotary_factor": 1.0, "mrope_interleaved": True}
    start, end, image, video = tokenizer.convert_tokens_to_ids(CONTROL[2:6])
    return {
        "text_config": text_config(tokenizer, f"{family}_text", rope_parameters=rope),
        "vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0]},
        **{"vision_start_token_id": start, "vision_end_token_id": end},
        **{"image_token_id": image, "video_token_id": video},
    }


def _gemma(folder, family):
    names = {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image>",
    }
    tokenizer = small_tokenizer("gemma3", extra_special_tokens=names)
    pixels = Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    Gemma3Processor(pixels, tokenizer, tokenizer.chat_template, 4).save_pretrained(folder)
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16}
    return {
        "text_config": text_config(tokenizer, **layers),
        "vision_config": CLIP_TOWER,
        "mm_tokens_per_image": 4,
        "image_token_index": tokenizer.image_token_id,
    }


def _llava(folder, family):
    tokenizer = small_tokenizer("llava_next")
    pixels = CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    options = {"chat_template": tokenizer.chat_template, "num_additional_image_tokens": 1}
    LlavaProcessor(pixels, tokenizer, 8, "default", **options).save_pretrained(folder)
    return {
        "text_config": text_config(tokenizer, model_type="llama"),
        "vision_config": CLIP_TOWER | {"model_type": "clip_vision_model"},
        "image_token_index": tokenizer.convert_tokens_to_ids("<image>"),
    }


def save_head(folder, **settings):
    """A Qwen3.5 backbone with a readout beside it, under transformers' own names."""
    save_vision(folder, "qwen3_5", AutoModel)
    codes = [*map(chr, range(65, 91)), "AA", "AB"]
    fields = {"format_version": 1, "codes": codes, "token_ids": [], "temperature": 1.5}
    (folder / "decision_config.json").write_text(json.dumps(fields | settings))
    save_file({"weight": torch.randn(len(codes), 32) / 3}, folder / "readout.safetensors")
    return str(folder)


def rename_as_matilda(folder):
    """The published checkpoint names remote classes in each of these files."""
    remote = {"auto_map": {"AutoConfig": "configuration_matilda_jev.MatildaJevConfig"}}
    text = (folder / "config.json").read_text().replace('"qwen3_5', '"matilda_jev')
    config = json.loads(text) | remote | {"architectures": ["MatildaJevModel"]}
    (folder / "config.json").write_text(json.dumps(config))
    path = folder / "tokenizer_config.json"
    remote = {"auto_map": {"AutoTokenizer": ["tokenization_matilda_jev.MatildaJevTokenizer", None]}}
    names = remote | {
        "tokenizer_class": "MatildaJevTokenizer",
        "processor_class": "MatildaJevProcessor",
    }
    path.write_text(json.dumps(json.loads(path.read_text()) | names))
    pixels = json.loads((folder / "preprocessor_config.json").read_text())
    (folder / "preprocessor_config.json").unlink()
    pixels["image_processor_type"] = "MatildaJevImageProcessor"
    parts = {
        "image_processor": pixels,
        "video_processor": {"video_processor_type": "MatildaJevVideoProcessor"},
    }
    (folder / "processor_config.json").write_text(
        json.dumps(parts | {"processor_class": "MatildaJevProcessor"})
    )


def noise(seed, size=(48, 32)):
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    return Image.fromarray(pixels)


def encoded(image, image_format="PNG", **options):
    file = BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


def data_url(image):
    data = image if isinstance(image, bytes) else encoded(image)
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"
