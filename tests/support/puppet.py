"""The real gateway and engine, over a stand-in model that tries to write what a test says."""

import copy

import torch

from backends.local.engine import LanguageEngine
from backends.local.language import LocalLanguageModel
from backends.local.scheduler import Limits
from gateway.chat.service import chat
from schemas.chat import ChatRequest
from tests.support.models import real_template
from tests.support.scripted import language_model, vocabulary_of
from tests.support.servers import user

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


class PuppetRunner:
    """Wants to write `script` from the reply's start, and `then` once `</think>` is there."""

    capacity = 4096

    def __init__(self, tokenizer, vocabulary):
        self.script, self.then, self.prompt_length = "", "", 0
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._ids = {text: token for token, text in enumerate(vocabulary.spellings)}

    def can_resume(self, slot):
        return True

    def exact(self, rows, tokens):
        return None

    def forward(self, batch):
        rows = {}
        for span in batch.spans:
            for position in range(span.start, len(span.slots)):
                if span.slots[position] in batch.reads:
                    rows[span.slots[position]] = self._logits(span.tokens[: position + 1])
        return torch.stack([rows[slot] for slot in batch.reads] or [torch.zeros(1)])

    def _logits(self, tokens):
        reply = b"".join(
            self._vocabulary.spellings[token] for token in tokens[self.prompt_length :]
        )
        _, is_closed, after = reply.partition(b"</think>")
        written, script = (after.lstrip(), self.then) if is_closed else (reply, self.script)
        logits = torch.zeros(len(self._vocabulary))
        logits[self._tokenizer.eos_token_id] = 50
        if script.encode().startswith(written):
            # The longest token that fits, or a shorter one if a mask or a ban rules that out.
            wanted = script.encode()[len(written) :]
            for length in range(1, min(len(wanted), 30) + 1):
                if (token := self._ids.get(wanted[:length])) is not None:
                    logits[token] = 100 + 20 * length
        return logits


class Puppet:
    runner_class = PuppetRunner

    def __init__(self, loader, tokenizer, template, *, single_token_markers=True, **options):
        self.tokenizer = copy.deepcopy(tokenizer)
        self.tokenizer.chat_template = real_template(template)
        if single_token_markers:
            self.tokenizer.add_tokens(MARKERS)
        vocabulary = vocabulary_of(self.tokenizer)
        self.runner = self.runner_class(self.tokenizer, vocabulary)
        engine = LanguageEngine(self.runner, Limits(4096, 256, 16))
        backend = LocalLanguageModel(loader.worker("cpu"), vocabulary, loader.sandbox, 4096).start(
            engine
        )
        self.model = language_model(self.tokenizer, backend, sandbox=loader.sandbox, **options)
        self.prompt, self.usage, self.context = "", {}, ""

    def rehearse(self, script, then="", **fields):
        request = ChatRequest.model_validate({"messages": user("Hi"), "temperature": 0} | fields)
        prompt = self.model.prompter.chat(request).tokens
        self.prompt = self.model.vocabulary.decode(prompt)
        self.runner.script, self.runner.then, self.runner.prompt_length = script, then, len(prompt)
        return request

    async def says(self, script, then="", **fields):
        """The whole reply. `context` is then everything after the prompt, forced text included."""
        reply = await chat(self.model, self.rehearse(script, then, **fields))
        (delta,) = await reply.collect()
        self.usage = reply.usage()
        tokens = reply._turns[0].context[self.runner.prompt_length :]
        self.context = self.model.vocabulary.decode(tokens)
        return delta

    @property
    def reasoning_tokens(self):
        return self.usage["completion_tokens_details"]["reasoning_tokens"]
