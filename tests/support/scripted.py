"""A backend that says what a test tells it to, behind the real gateway."""

import asyncio

from backends.base import Chunk, Sampling, Token
from backends.vocabulary import read_vocabulary
from gateway.chat.model import assemble
from gateway.chat.template import read_template
from schemas.config import ModelOptions


class ScriptedBackend:
    """Its script holds token ids, errors to raise and `threading.Event`s to wait for."""

    context_length = 256

    def __init__(self):
        self.script = [100]
        self.generations = []

    async def prepare(self, grammar):
        pass

    async def check(self, generation):
        pass

    async def generate(self, generation):
        self.generations.append(generation)
        return self._play(self.script)

    async def _play(self, script):
        for position, item in enumerate(script, 1):
            if isinstance(item, Exception):
                raise item
            if isinstance(item, int):
                finish_reason = "length" if position == len(script) else None
                yield Chunk([Token(item, -1.0)], 0, finish_reason)
            else:
                await asyncio.to_thread(item.wait, 30)

    async def is_healthy(self):
        return False

    def close(self):
        pass


def language_model(tokenizer, backend=None, defaults=None, sandbox=None, **options):
    template = read_template(tokenizer)
    vocabulary = vocabulary_of(tokenizer)
    backend, defaults = backend or ScriptedBackend(), defaults or Sampling()
    options = ModelOptions(**options)
    return assemble(backend, tokenizer, template, vocabulary, defaults, sandbox, options)


def vocabulary_of(tokenizer):
    return read_vocabulary(tokenizer, len(tokenizer), frozenset({tokenizer.eos_token_id}))
