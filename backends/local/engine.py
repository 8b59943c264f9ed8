"""One step of continuous batching: plan, run the model, then sample or score.

On a GPU the engine works one step ahead. It plans and launches a pass before it has seen the
tokens of the pass before, with placeholders that the device fills in. While that pass runs, it
reads those tokens, advances the grammars, and queues the sampling that needs their masks.
"""

import logging
import time
import traceback
from collections.abc import Callable, Collection

import torch

from backends.local.cpu.drawing import draw_tokens
from backends.local.devices import failed_pass, is_out_of_memory
from backends.local.flights import Flight
from backends.local.jobs import Decoding, Job
from backends.local.prefix_cache import PrefixCache
from backends.local.runners.base import Runner
from backends.local.sampling import Drawing
from backends.local.scheduler import Limits, Scheduler, Step
from backends.local.worker import Letter
from schemas.errors import LogitgateError

logger = logging.getLogger(__name__)


# Roughly how long a GPU idles if the host waits for one step's tokens before it plans the next.
_IDLE_SECONDS, _IDLE_SECONDS_PER_JOB = 3e-4, 2e-5
# A GPU can make tokens faster than the event loop can send them one by one, and the two threads
# share the interpreter. So each running reply adds this much to the time between deliveries.
_DELIVERY_SECONDS_PER_JOB = 2e-4


class LanguageEngine:
    def __init__(
        self,
        runner: Runner,
        limits: Limits,
        cheap_rows: int = 0,
        *,
        draw: Drawing = draw_tokens,
        pass_seconds: float | None = None,
    ) -> None:
        """With `cheap_rows`, it drafts. With `pass_seconds`, a small pass's time, it works ahead.

        Both need a runner that can resume anywhere.
        """
        self.runner = runner
        self.scheduler: Scheduler[Job] = Scheduler(
            PrefixCache(runner.capacity), limits, runner.can_resume
        )
        self._cheap_rows, self._draft_rows = cheap_rows, limits.step_reads // 2
        self._draw, self._pass_seconds = draw, pass_seconds
        self._live: set[Job] = set()
        self._flight: Flight | None = None
        self._letters: list[Letter] = []
        self._undelivered: set[Decoding] = set()
        self._delivered_at = 0.0

    @property
    def busy(self) -> bool:
        # A pass whose jobs have all left has filled slots, which must still prove to be finite.
        return bool(self._live or self._flight)

    def add(self, job: Job) -> None:
        self._live.add(job)
        self.scheduler.add(job)

    def remove(self, job: Job) -> None:
        self._live.discard(job)
        self.scheduler.remove(job)

    def step(self) -> list[Letter]:
        self._advance()
        self._deliver()
        letters, self._letters = self._letters, []
        return letters

    def _advance(self) -> None:
        earlier, self._flight = self._flight, None
        holders = self._add_placeholders(earlier) if earlier else []
        step = self.scheduler.plan()
        step.batch.drawn = earlier and earlier.drawn
        for job in step.members:
            job.mailbox.ticket.start()
        logits = _outcome(lambda: self.runner.forward(step.batch)) if step.batch.size else None
        for job in holders:
            job.tokens.pop()
        if earlier:
            is_void = isinstance(logits, Exception) or not earlier.is_finite()
            if is_void:  # The next step starts from known tokens, and finds out who is at fault.
                self.scheduler.undo(step)
            self._land(earlier)
            if is_void:
                return
        if isinstance(logits, Exception):
            self._retry(step, logits)
        elif logits is not None:
            self._sample(step, logits)

    def _add_placeholders(self, flight: Flight) -> list[Decoding]:
        holders = [job for job in flight.choosers if job.room > 1 and job in self._live]
        for job in holders:
            job.tokens.append(~flight.choosers[job])
        return holders

    def _sample(self, step: Step[Job], logits: torch.Tensor) -> None:
        flight = _outcome(lambda: Flight(step, self._live, logits, self.runner, self._draw))
        if isinstance(flight, Exception):
            self._retry(step, flight)
        # After a draft, nobody knows where the reply ends until the results are in.
        elif step.is_retry or flight.has_drafts or self._pays_to_wait(flight.choosers):
            self._land_and_draft(flight)
        else:
            self._flight = flight

    def _pays_to_wait(self, jobs: Collection[Decoding]) -> bool:
        """Whether drafts and jumps, which need the last token, save more than idling costs."""
        if self._pass_seconds is None:
            return True
        idle = _IDLE_SECONDS + _IDLE_SECONDS_PER_JOB * len(jobs)
        if idle > self._pass_seconds:
            return False
        drafts = self._longest_draft() > 0
        chances = sum(job.chance_of_more(drafts=drafts) for job in jobs)
        return chances * self._pass_seconds > idle * len(jobs)

    def _longest_draft(self) -> int:
        running = len(self.scheduler.roster.running)
        return self._draft_rows // running if self._cheap_rows and running else 0

    def _land_and_draft(self, flight: Flight) -> None:
        self._land(flight)
        jobs = [job for job in flight.choosers if job in self._live and not job.finish_reason]
        if flight.is_finite() and (most := self._longest_draft()) and self._pays_to_wait(jobs):
            running = len(self.scheduler.roster.running)
            for job in jobs:
                try:
                    # A row makes everyone's step longer, and a right guess saves this job a step.
                    job.guess(running / (running + self._cheap_rows), most)
                except Exception as error:
                    self._fail(job, error)

    def _land(self, flight: Flight) -> None:
        """Hands the step's results to its jobs."""
        if not flight.is_finite():
            self._retry(flight.step, FloatingPointError("the logits are not finite"))
            return
        for scoring, logprobs in flight.scores():
            scoring.logprobs += logprobs
            if not scoring.unscored and scoring in self._live:
                self.remove(scoring)
                self._letters.append((scoring.mailbox, None))
        for job, tokens in flight.replies():
            if job not in self._live:
                continue
            if job in flight.choosers and not job.draft:
                self.scheduler.resolve(job, tokens[-1].id)
            try:
                valid = job.receive(tokens)
            except Exception as error:
                self._fail(job, error)
                continue
            if valid is not None:
                self.scheduler.rewind(job, valid)
            if job.is_done:
                self.remove(job)
                self._letters.append((job.mailbox, job.take_chunk()))
            elif job.has_delivered:
                self._undelivered.add(job)
            else:
                self._letters.append((job.mailbox, job.take_chunk()))

    def _deliver(self) -> None:
        now = time.monotonic()
        interval = _DELIVERY_SECONDS_PER_JOB * len(self._undelivered)
        if self._pass_seconds is None or now >= self._delivered_at + interval or not self._live:
            jobs = [job for job in self._undelivered if job in self._live]
            self._letters += [(job.mailbox, job.take_chunk()) for job in jobs]
            self._undelivered, self._delivered_at = set(), now

    def _retry(self, step: Step[Job], error: Exception) -> None:
        if self.scheduler.retry(step, needs_less=is_out_of_memory(error)):
            logger.warning("Running a pass again in halves, after %s", type(error).__name__)
        else:
            for job in self._live & step.members.keys():
                self._fail(job, error)

    def _fail(self, job: Job, error: Exception) -> None:
        self._live.discard(job)
        self.scheduler.abandon(job)
        reason = error if isinstance(error, LogitgateError) else failed_pass(error)
        self._letters.append((job.mailbox, reason))


def _outcome[T](work: Callable[[], T]) -> T | Exception:
    """The result, or the error if it is one that the device survives."""
    try:
        return work()
    except torch.AcceleratorError:
        raise
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # They hold the failed pass's memory.
        return error
