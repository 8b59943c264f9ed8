"""Decisions in this process, on models that are loaded as the server loads them."""

from gateway.decisions import dialects
from gateway.loading.models import load_models
from schemas.config import Settings
from schemas.systemone import SystemOneRequest
from tests.support.models import save_tiny
from tests.support.vision import small_tokenizer

TEAMS = {"shipping": "Parcels and delivery", "billing": "Charges and refunds", "sales": None}
QUESTIONS = {
    "team": {"type": "choice", "instructions": "Which team should handle this?", "criteria": TEAMS},
    "refund": {"type": "noul", "instructions": "Does the customer want money back?"},
    "mood": {
        "type": "score",
        "instructions": "\nHow angry?",
        "criteria": ["Calm", "Cross", "Livid"],
    },
    "spam": {
        "type": "noul",
        "criteria": {"true": "An advert", "false": {"kind": "A real request"}},
    },
}
STATE = "I was charged twice for my order. Please refund one of the payments."


def save_chat_model(folder, family="llama", template="qwen2_5"):
    tokenizer = small_tokenizer(template)
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 4096}
    return save_tiny(folder, family, eos_token_id=tokenizer.eos_token_id, **sizes)


def load(loader, *models, **settings):
    defaults = {"models": list(models), "device": "cpu", "dtype": "float32", "cache_tokens": 16384}
    return load_models(Settings(**defaults | settings), loader)


async def decide(registry, state=STATE, questions=QUESTIONS, **fields):
    request = SystemOneRequest.model_validate({"state": state, "questions": questions, **fields})
    name, decider = registry.pick_decider(request)
    return await dialects.answer(decider, name, request)


def shares(answers):
    """Every probability, by question and option."""
    return {
        (key, option): share
        for key, answer in answers.items()
        for option, share in answer.get("probabilities", {"true": answer.get("noul")}).items()
    }


def computed_tokens(backend):
    """A list that gets the size of each pass that the model runs from now on."""
    sizes, runner = [], backend.engine.runner
    if hasattr(runner, "decoder"):
        forward = runner.forward
        runner.forward = lambda batch: sizes.append(batch.size) or forward(batch)
    else:  # The native runner may compute more than its batch.
        embeddings = runner._model.get_input_embeddings()
        embeddings.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].numel()))
    return sizes
