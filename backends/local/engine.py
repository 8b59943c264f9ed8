"""One step of continuous batching: plan, run the model, then sample or score."""

import logging
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from backends.base import Chunk, Token
from backends.local.devices import failed_pass, is_out_of_memory, on_device
from backends.local.jobs import Decoding, Job, Scoring
from backends.local.prefix_cache import PrefixCache
from backends.local.runners.base import Runner
from backends.local.sampling import pick
from backends.local.scheduler import Limits, Scheduler
from backends.local.worker import Letter
from schemas.errors import LogitgateError

logger = logging.getLogger(__name__)

# Widening all the logits at once would take longer than the model's head does.
_BLOCK_ROWS = 8


class LanguageEngine:
    def __init__(self, runner: Runner, limits: Limits, cheap_rows: int = 0) -> None:
        """With `cheap_rows`, it drafts. That needs a runner which can resume anywhere."""
        self._cheap_rows, self._draft_rows = cheap_rows, limits.step_reads // 2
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
        readers = [(job, rows) for job, rows in step.members.items() if rows]
        scoring = {job: rows for job, rows in readers if isinstance(job, Scoring)}
        decoding = {job: rows for job, rows in readers if isinstance(job, Decoding)}
        try:  # No job changes here, so all of it can be run again.
            logits = self.runner.forward(step.batch)
            chosen = _choose(_choosing(decoding), logits, is_checked=True)
            scores = self._scores(scoring, logits)
        except torch.AcceleratorError:
            raise  # No later pass would work.
        except Exception as error:
            if self.scheduler.retry(step, needs_less=is_out_of_memory(error)):
                logger.warning("Running a pass again in halves, after %s", type(error).__name__)
                return []
            return [self._fail(job, error) for job in step.members]
        letters = list(self._record(scores))
        for job, rows in decoding.items():
            try:
                letters.append((job.mailbox, self._decode(job, logits, rows, chosen.get(job))))
            except torch.AcceleratorError:
                raise
            except Exception as error:
                letters.append(self._fail(job, error))
        return letters

    def _fail(self, job: Job, error: Exception) -> Letter:
        self.scheduler.abandon(job)
        return job.mailbox, error if isinstance(error, LogitgateError) else failed_pass(error)

    def _scores(
        self, jobs: dict[Scoring, list[int]], logits: Tensor
    ) -> dict[Scoring, list[dict[int, float]]]:
        if not jobs:
            return {}
        wanted = {job: list(zip(rows, job.unscored, strict=False)) for job, rows in jobs.items()}
        cells = [(row, t) for reads in wanted.values() for row, tokens in reads for t in tokens]
        rows, columns = map(list, zip(*cells, strict=True))
        logprobs = iter(_logprobs(logits, rows, columns, self.runner.exact(rows, columns)))
        return {
            job: [{token: next(logprobs) for token in tokens} for _, tokens in reads]
            for job, reads in wanted.items()
        }

    def _record(self, scores: dict[Scoring, list[dict[int, float]]]) -> Iterator[Letter]:
        for job, logprobs in scores.items():
            job.logprobs += logprobs
            if not job.unscored:
                self.remove(job)
                yield job.mailbox, None

    def _decode(self, job: Decoding, logits: Tensor, rows: list[int], first: int | None) -> Chunk:
        """The rows are those of its forced tokens, of its `first` choice, and of its draft."""
        forced = job.unreported
        for token, row in zip(forced, rows, strict=False):
            job.report(_describe(token, logits[row], job.generation.alternatives))
        if first is not None:
            self._extend(job, logits, rows[len(forced) :], first)
        if job.is_done:
            self.remove(job)
        elif first is not None and self._cheap_rows and not job.finish_reason:
            running = len(self.scheduler.roster.running)
            # A row makes everyone's step longer, and a right guess saves this job a step.
            job.guess(running / (running + self._cheap_rows), self._draft_rows // running)
        return job.take_chunk()

    def _extend(self, job: Decoding, logits: Tensor, rows: list[int], token: int) -> None:
        """Chooses tokens for as long as they are the draft's, since only then is a row valid."""
        guesses: list[int | None] = [*job.take_draft(), None]
        for at, (row, drafted) in enumerate(zip(rows, guesses, strict=False)):
            if at:
                token = _choose({job: row}, logits)[job]
            computed = len(job.tokens)
            job.append(_describe(token, logits[row], job.generation.alternatives), drafted)
            if token != drafted or job.finish_reason or len(job.tokens) > computed + 1:
                break
        self.scheduler.rewind(job, computed)


def _choosing(jobs: dict[Decoding, list[int]]) -> dict[Decoding, int]:
    """Those that have read the row after their last token, with that row."""
    places = {job: len(job.unreported) for job in jobs if not job.finish_reason}
    return {job: jobs[job][at] for job, at in places.items() if at < len(jobs[job])}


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


def _choose(
    jobs: dict[Decoding, int], logits: Tensor, *, is_checked: bool = False
) -> dict[Decoding, int]:
    """It waits for the device once: the check of the logits comes back with the tokens."""
    # A copy: jobs with the same tokens share a row, and log-probabilities need it raw.
    restricted = logits.index_select(
        0, on_device([*jobs.values()], logits.device, torch.long)
    ).float()
    for job, row in zip(jobs, restricted, strict=True):
        job.restrict(row)
    tokens = pick(restricted, [job.sampler for job in jobs], may_wait=logits.is_cpu)
    if is_checked:
        tokens = torch.cat([tokens, logits.amax(-1).double()])
    numbers = tokens.tolist()
    if not all(map(math.isfinite, numbers)):
        raise FloatingPointError("the logits are not finite")
    return dict(zip(jobs, map(int, numbers), strict=False))


def _describe(token: int, logits: Tensor, alternatives: int | None) -> Token:
    if alternatives is None:
        return Token(token)
    logprobs = logits.float().log_softmax(-1)
    values, ids = logprobs.topk(min(alternatives, len(logprobs)))
    top = list(zip(ids.tolist(), values.tolist(), strict=True))
    return Token(token, logprobs[token].item(), top)
