"""A vision model's processor: from messages with pictures to tokens and pixel arrays."""

import copy
import hashlib
import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image
from transformers import PROCESSOR_MAPPING, AutoImageProcessor, PreTrainedTokenizerBase
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from backends.base import Images
from backends.checkpoint import Checkpoint
from schemas.errors import first_line

logger = logging.getLogger(__name__)

# Of different shapes, so that whatever a model keeps from one prompt is wrong for the other.
_SAMPLE_SIZES = ((256, 32), (32, 320))
_PARTS = ("image_processor", "tokenizer")


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    images: Images | None = None


class VisionProcessor:
    """Any thread may call it."""

    def __init__(self, processor: Any, chat_template: str, checkpoint: Checkpoint) -> None:
        self._processor = processor
        self._chat_template = chat_template
        self._image_token = checkpoint.config.image_token_id
        self._lock = threading.Lock()

    def encode(self, messages: Sequence[Any], **options: Any) -> Prompt:
        """Control tokens in the messages count as such: not every processor can keep them text."""
        with self._lock:
            arrays = self._processor.apply_chat_template(
                messages,
                chat_template=self._chat_template,
                tokenize=True,
                return_dict=True,
                return_tensors="np",
                sanitize_control_tokens=False,
                **options,
            )
        ids = arrays.pop("input_ids")
        arrays.pop("attention_mask", None)
        places = np.flatnonzero(ids[0] == self._image_token)
        if not len(places):
            raise ValueError("it leaves out the images")
        length = int(places[-1]) + 1
        marks = {name: each[:, :length] for name, each in arrays.items() if each.shape == ids.shape}
        pixels = {name: each for name, each in arrays.items() if name not in marks}
        digest = hashlib.sha256()
        for array in pixels.values():
            digest.update(str(array.shape).encode())
            digest.update(np.ascontiguousarray(array).data)
        return Prompt(ids[0].tolist(), Images(length, pixels, marks, digest.hexdigest()))

    def samples(self) -> list[Prompt]:
        """Prompts to check the engine with."""
        text = {"type": "text", "text": "What can be seen in this picture, and where?"}
        pictures = (
            Image.linear_gradient("L").resize(size).convert("RGB") for size in _SAMPLE_SIZES
        )
        contents = ([{"type": "image", "image": picture}, text] for picture in pictures)
        # A processor that cuts every image into tiles would make the check five times as slow.
        splits = hasattr(self._processor.image_processor, "do_image_splitting")
        whole = {"do_image_splitting": False} if splits else {}
        turns = ([{"role": "user", "content": content}] for content in contents)
        return [self.encode(turn, processor_kwargs=dict(whole)) for turn in turns]


def stock_processor(checkpoint: Checkpoint, tokenizer: PreTrainedTokenizerBase) -> Any:
    """The model's own, if it has one that works, with a copy of the tokenizer.

    It uses Pillow and has no video or audio parts, since those would need torchvision and more.
    """
    if not checkpoint.has_vision:
        return None
    try:
        stock: Any = PROCESSOR_MAPPING[type(checkpoint.config)]
        parts = classmethod(lambda _: [part for part in stock.get_attributes() if part in _PARTS])
        images_only: Any = type(stock.__name__, (stock,), {"get_attributes": parts})
        return images_only.from_pretrained(
            checkpoint.folder,
            tokenizer=copy.deepcopy(tokenizer),
            image_processor=_image_processor(checkpoint),
        )
    except Exception as error:  # A processor can raise anything, and text works without one.
        logger.warning("Taking no images: %s", first_line(error))
        return None


def _image_processor(checkpoint: Checkpoint) -> Any:
    if checkpoint.is_renamed:
        return Qwen2VLImageProcessorPil.from_pretrained(checkpoint.folder)
    return AutoImageProcessor.from_pretrained(
        checkpoint.folder, backend="pil", trust_remote_code=checkpoint.trusts_code
    )
