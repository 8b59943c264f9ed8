"""Tiny random rerankers of each family, with a plain forward pass to compare them with."""

import json
import string

import torch
from tokenizers import pre_tokenizers
from transformers import AutoModelForSeq2SeqLM, Qwen2Tokenizer, T5Gemma2Config, XLMRobertaTokenizer
from transformers.modeling_outputs import BaseModelOutput

from tests.support.models import SHAPE
from tests.support.vision import CLIP_TOWER

JUDGE = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".'
)


def answering_tokenizer():
    """Bytes, `yes` and `no`, and merges that reach across a document's edges. It has no pad."""
    merges = [("y", "e"), ("ye", "s"), ("n", "o"), ("Ġ", "B"), (".", "Ċ"), (":", "Ċ"), ("Ġ", "Ġ")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    vocab = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = Qwen2Tokenizer(vocab=vocab, merges=merges, pad_token=None)
    control = ["<|im_start|>", "<|im_end|>", "<bos>", "<start_of_turn>", "<end_of_turn>"]
    tokenizer.add_tokens(control, special_tokens=True)
    return tokenizer


def unigram_tokenizer():
    """XLM-R's kind: its control tokens are also pieces of the model, with the best score."""
    control = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    pieces = ["▁", "▁B", "▁Re", "a.", "b.", ":(", *string.ascii_letters, *"0123456789.:()<>/"]
    vocab = [(each, 0.0) for each in control] + [(each, -5.0) for each in pieces]
    return XLMRobertaTokenizer(vocab=vocab)


def save_kalm(folder, shape=None, tokenizer=None, **settings):
    torch.manual_seed(0)
    tokenizer = tokenizer or answering_tokenizer()
    tokenizer.save_pretrained(folder)
    tiny = SHAPE | {
        **{"vocab_size": len(tokenizer) + 2, "max_position_embeddings": 2048, "pad_token_id": 0},
        **{"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]},
        "final_logit_softcapping": 3.0,
    }
    text = shape or tiny
    last = text["vocab_size"] - 1
    encoder = {
        "text_config": text,
        "vision_config": CLIP_TOWER,
        "mm_tokens_per_image": 4,
        "eoi_token_index": last,
    }
    config = T5Gemma2Config(
        encoder=encoder, decoder=text, initializer_range=text.get("initializer_range", 0.02)
    )
    AutoModelForSeq2SeqLM.from_config(config).save_pretrained(folder)
    lengths = {"query_max_length": 64, "document_max_length": 200, "encoder_chunk_size": 4}
    (folder / "kalm_cross_encoder_config.json").write_text(json.dumps(lengths | settings))
    (folder / "modules.json").write_text('[{"path": "", "type": "kalm_cross_encoder.Module"}]')
    return str(folder)


def kalm_margin(model, query, document, chunk_size, instruction):
    tokenizer = answering_tokenizer()
    prompt = (
        f"<bos><start_of_turn>user\n{JUDGE}\n\n<Instruct>: {instruction}\n<Query>: {query}"
        "<end_of_turn>\n<start_of_turn>model\n\n\n\n"
    )
    source, target = (
        torch.tensor([tokenizer.encode(text)]) for text in (f"<Document>: {document}", prompt)
    )
    states = model.get_encoder()(input_ids=source).last_hidden_state
    pooled = torch.stack([chunk.mean(1) for chunk in states.split(chunk_size, 1)], 1)
    logits = model(
        encoder_outputs=BaseModelOutput(pooled), decoder_input_ids=target, use_cache=False
    ).logits
    return yes_over_no(logits)


def yes_over_no(logits):
    yes, no = answering_tokenizer().convert_tokens_to_ids(["yes", "no"])
    return (logits[0, -1, yes] - logits[0, -1, no]).item()
