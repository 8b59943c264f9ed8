"""One step of continuous batching: plan, run the model, then sample or score."""

import logging
from collections.abc import Iterator

import torch
from torch import Tensor

from backends.base import Token
from backends.local.devices import failed_pass, finite, is_out_of_memory
from backends.local.jobs import Decoding, Job, Scoring
from backends.local.prefix_cache import PrefixCache
from backends.local.runners.base import Runner
from backends.local.sampling import pick
from backends.local.scheduler import Limits, Scheduler, Step
from backends.local.worker import Letter
from schemas.errors import LogitgateError, first_line

logger = logging.getLogger(__name__)

# Widening all the logits at once would take longer than the model's head does.
_BLOCK_ROWS = 8


class LanguageEngine:
    def __init__(self, runner: Runner, limits: Limits) -> None:
        self.runner = runner
        self.scheduler: Scheduler[Job] = Scheduler(
            PrefixCache(runner.capacity), limits, runner.can_resume
        )

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.roster.parties)

    def add(self, job: Job) -> None:
        self.scheduler.add(job)

    def remove(self, job: Job) -> None:
        self.scheduler.remove(job)

    def step(self) -> list[Letter]:
        step = self.scheduler.plan()
        for job in step.members:
            job.mailbox.ticket.start()
        try:
            logits = self.runner.forward(step.batch)
            finite(logits.amax(-1))
        except torch.AcceleratorError:
            raise  # No later pass would work.
        except Exception as error:
            if not self.scheduler.retry(step, needs_less=is_out_of_memory(error)):
                return self._fail(step, error)
            logger.warning("Running a failed pass again, in halves: %s", first_line(error))
            return []
        try:
            return self._read(step, logits)
        except Exception as error:
            return self._fail(step, error)

    def _fail(self, step: Step[Job], error: Exception) -> list[Letter]:
        logger.error("A forward pass failed", exc_info=error)
        for job in step.members:
            self.scheduler.abandon(job)
        return [(job.mailbox, failed_pass(error)) for job in step.members]

    def _read(self, step: Step[Job], logits: Tensor) -> list[Letter]:
        readers = [(job, rows) for job, rows in step.members.items() if rows]
        scoring = {job: rows for job, rows in readers if isinstance(job, Scoring)}
        decoding = {job: rows for job, rows in readers if isinstance(job, Decoding)}
        return [*self._score(scoring, logits), *self._decode(decoding, logits)]

    def _score(self, jobs: dict[Scoring, list[int]], logits: Tensor) -> Iterator[Letter]:
        if not jobs:
            return
        wanted = {job: list(zip(rows, job.unscored, strict=False)) for job, rows in jobs.items()}
        cells = [(row, t) for reads in wanted.values() for row, tokens in reads for t in tokens]
        rows, columns = map(list, zip(*cells, strict=True))
        logprobs = iter(_logprobs(logits, rows, columns, self.runner.exact(rows, columns)))
        for job, reads in wanted.items():
            job.logprobs += [{token: next(logprobs) for token in tokens} for _, tokens in reads]
            if not job.unscored:
                self.remove(job)
                yield job.mailbox, None

    def _decode(self, jobs: dict[Decoding, list[int]], logits: Tensor) -> Iterator[Letter]:
        choosing: dict[Decoding, int] = {}
        for job, rows in jobs.items():
            forced = job.unreported
            for token, row in zip(forced, rows, strict=False):
                job.report(_describe(token, logits[row], job.generation.alternatives))
            if len(rows) > len(forced) and not job.finish_reason:
                choosing[job] = rows[-1]
        chosen = _choose(choosing, logits)
        for job in jobs:
            try:
                if job in choosing:
                    alternatives = job.generation.alternatives
                    job.append(_describe(chosen[job], logits[choosing[job]], alternatives))
            except LogitgateError as error:
                self.remove(job)
                yield job.mailbox, error
                continue
            if job.is_done:
                self.remove(job)
            yield job.mailbox, job.take_chunk()


def _logprobs(
    logits: Tensor, rows: list[int], tokens: list[int], exact: Tensor | None
) -> list[float]:
    """Rounded logits would move a probability by up to 0.1 with whatever else is in the batch."""
    cells = logits[rows, tokens]
    values = cells.float()
    if exact is not None:
        # One that rounds to something else was capped or scaled after the head.
        values = torch.where(exact.to(cells.dtype) == cells, exact, values)
    places, columns = torch.tensor([rows, tokens], device=logits.device)
    totals = []
    for number, block in enumerate(logits.split(_BLOCK_ROWS)):
        widened, is_here = block.to(torch.float32, copy=True), places // _BLOCK_ROWS == number
        widened[places[is_here] % _BLOCK_ROWS, columns[is_here]] = values[is_here]
        totals.append(widened.logsumexp(-1))
    return (values - torch.cat(totals)[places]).tolist()


def _choose(jobs: dict[Decoding, int], logits: Tensor) -> dict[Decoding, int]:
    if not jobs:
        return {}
    # A copy: jobs with the same tokens share a row, and log-probabilities need it raw.
    restricted = logits[list(jobs.values())].float()
    for job, row in zip(jobs, restricted, strict=True):
        job.restrict(row)
    return dict(zip(jobs, pick(restricted, [job.sampler for job in jobs]), strict=True))


def _describe(token: int, logits: Tensor, alternatives: int | None) -> Token:
    if alternatives is None:
        return Token(token)
    logprobs = logits.float().log_softmax(-1)
    values, ids = logprobs.topk(min(alternatives, len(logprobs)))
    top = list(zip(ids.tolist(), values.tolist(), strict=True))
    return Token(token, logprobs[token].item(), top)
