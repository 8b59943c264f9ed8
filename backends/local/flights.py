"""All that a step wants from its logits, queued on the device and read back in one wait."""

import math
from collections.abc import Container, Iterator
from functools import cache

import numpy as np
from torch import Tensor

from backends.base import Token
from backends.local import logprobs
from backends.local.jobs import Decoding, Job, Scoring
from backends.local.runners.base import Runner
from backends.local.sampling import Draw, Drawing
from backends.local.scheduler import Step
from backends.local.transfers import Readback, fill_placeholders, on_device

_bare_token = cache(Token)


class Flight:
    """A step whose results are on their way to the host. It changes no job, so it can be redone."""

    def __init__(
        self, step: Step[Job], live: Container[Job], logits: Tensor, runner: Runner, draw: Drawing
    ) -> None:
        self.step = step
        self.choosers: dict[Decoding, int] = {}
        """The jobs that get a new token, each with the number of its first draw."""
        self._draws: list[Draw] = []
        self._tokens: list[int] = []
        """For each row that a reply reads, its forced token or the placeholder of its draw."""
        self._replies: list[tuple[Decoding, int, int]] = []
        self._described: dict[int, tuple[int, int]] = {}
        """By place among those tokens: its row, and how many alternatives it needs."""
        self._scorings: dict[Scoring, list[tuple[int, list[int]]]] = {}
        for job, rows in step.members.items():
            if not rows or job not in live:
                continue
            if isinstance(job, Scoring):
                self._scorings[job] = list(zip(rows, job.unscored, strict=False))
            # A token that has turned out to be forced since the step was planned needs no row.
            elif rows := rows[job.reported - 1 - step.origins[job][1] :]:
                self._add_reply(job, rows)

        self.drawn = draw(logits, self._draws) if self._draws else None
        results = {"peaks": logits.amax(-1)}
        if self.drawn is not None:
            results["drawn"] = self.drawn
        if self._described:
            results.update(zip(("chosen", "ids", "best"), self._describe(logits), strict=True))
        reads = (read for reads in self._scorings.values() for read in reads)
        self._cells = sorted({(row, token) for row, tokens in reads for token in tokens})
        if self._cells:
            results["scores"] = logprobs.score(logits, self._cells, runner)
        self._results = Readback(results)

    def _add_reply(self, job: Decoding, rows: list[int]) -> None:
        tokens, draws = self._tokens, self._draws
        start, unread = len(tokens), rows
        if forced := job.unreported:
            tokens += forced[: len(rows)]
            unread = rows[len(forced) :]
        if unread and not job.finish_reason:
            self.choosers[job] = len(draws)
            for each in job.draws(unread):
                tokens.append(~len(draws))
                draws.append(each)
        self._replies.append((job, start, len(tokens)))
        if (count := job.generation.alternatives) is not None:
            places = range(start, len(tokens))
            self._described.update((at, (rows[at - start], count)) for at in places)

    def _describe(self, logits: Tensor) -> list[Tensor]:
        known = np.array([self._tokens[at] for at in self._described])
        tokens = on_device(known.copy(), logits.device)
        fill_placeholders(tokens, known, self.drawn)
        rows, counts = zip(*self._described.values(), strict=True)
        return logprobs.describe(logits, list(rows), tokens, max(counts))

    @property
    def has_drafts(self) -> bool:
        return any(job.draft for job in self.choosers)

    def is_finite(self) -> bool:
        """Whether the logits were. Like the methods below, it waits for the results."""
        return all(map(math.isfinite, self._results.values["peaks"]))

    def replies(self) -> list[tuple[Decoding, list[Token]]]:
        """For each job, its forced tokens that were read, and then the results of its draws."""
        results = self._results.values
        drawn = results.get("drawn", [])
        tokens = [_bare_token(drawn[~each] if each < 0 else each) for each in self._tokens]
        for number, (at, (_, count)) in enumerate(self._described.items()):
            best = zip(results["ids"][number][:count], results["best"][number], strict=False)
            tokens[at] = Token(tokens[at].id, results["chosen"][number], list(best))
        return [(job, tokens[start:stop]) for job, start, stop in self._replies]

    def scores(self) -> Iterator[tuple[Scoring, list[dict[int, float]]]]:
        """For each job and each position that it read, the log-probabilities that it wants."""
        by_cell = dict(zip(self._cells, self._results.values.get("scores", []), strict=True))
        for job, reads in self._scorings.items():
            yield job, [{token: by_cell[row, token] for token in tokens} for row, tokens in reads]
