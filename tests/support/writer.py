"""The real gateway and engine, over a stand-in model that has a few texts in mind."""

import math

import torch

from gateway.chat.service import chat
from tests.support.puppet import Puppet, PuppetRunner


class WriterRunner(PuppetRunner):
    """Its script maps texts to their probabilities. Off all of them, it ends as soon as it can."""

    def _logits(self, tokens):
        written = self._vocabulary.text_of(tokens[self.prompt_length :])
        weights = torch.full([len(self._vocabulary)], 1e-30, dtype=torch.float64)
        weights[[self._ids[each] for each in (b'"', b"]", b"}", b"0", b",")]] = 1e-20
        for text, chance in self.script.items():
            if not text.encode().startswith(written):
                continue
            wanted = text.encode()[len(written) :]
            starts = [self._ids.get(wanted[:length]) for length in range(30, 0, -1)]
            tokens = dict.fromkeys(each for each in starts if wanted and each is not None)
            for rank, token in enumerate(tokens or [self._tokenizer.eos_token_id]):
                weights[token] += chance * math.exp(-9 * min(rank, 1) - rank / 9)
        return weights.log().float()


class Writer(Puppet):
    runner_class = WriterRunner

    async def writes(self, schema, texts, **fields):
        """The reply under the schema. `texts` is a script, or the one text that it has in mind."""
        script = {texts: 1} if isinstance(texts, str) else texts
        return await self.says(script, guided_json=schema, **{"max_tokens": 300} | fields)

    async def streams(self, schema, texts):
        request = self.rehearse(texts, guided_json=schema, max_tokens=300)
        return [each.text async for each in (await chat(self.model, request)).stream()]
