"""Prometheus metrics. Every label's values come from the server's own settings, not from users."""

from collections.abc import Iterator
from dataclasses import asdict

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from backends.base import Caching, Replicated
from gateway.http.admission import Admission
from gateway.http.records import Record
from gateway.registry import Registry

_SECONDS = (*(step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)), 1000)
# By a ticket's field.
_USAGE = {
    "prompt_tokens": "Tokens read, cached ones included",
    "cached_tokens": "Prompt tokens that were cache hits",
    "completion_tokens": "Tokens written",
    "jumped_tokens": "Tokens that a grammar forced, and that took no step of their own",
    "budgets_hit": "Thoughts that their budget ended",
}
# By a record's stage.
_STAGES = {
    "queue": ("queue_time", "From reaching the local engine to running on it"),
    "first_token": ("time_to_first_token", "From arrival to the first piece of the reply"),
    "total": ("request_duration", "From arrival to the end"),
}


class Metrics:
    def __init__(self, registry: Registry, admission: Admission) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.registry.register(_State(registry, admission))
        self._requests = self._counter("requests", "Requests that have ended", "route", "outcome")
        self._refusals = self._counter("refusals", "Requests refused", "status")
        self._usage = {name: self._counter(name, text) for name, text in _USAGE.items()}
        self._stages = {stage: self._histogram(*named) for stage, named in _STAGES.items()}
        self.token_gaps = self._histogram("time_between_tokens", "Between the pieces of a reply")
        # A series that exists from the start lets `rate` see its first increase.
        for name in set(map(registry.first_name, registry.models)):
            for metric in (*self._usage.values(), *self._stages.values(), self.token_gaps):
                metric.labels(name)

    def finish(self, record: Record, route: str) -> None:
        model, outcome = record.model, record.outcome
        self._requests.labels(model, route, outcome).inc()
        if outcome == "refused":
            self._refusals.labels(model, record.status).inc()
        for name, counter in self._usage.items():
            if count := getattr(record.ticket, name):
                counter.labels(model).inc(count)
        if record.ticket.started_at:
            for stage, seconds in record.seconds().items():
                if stage in self._stages:
                    self._stages[stage].labels(model).observe(seconds)

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"logitgate_{name}", text, ["model", *labels], registry=self.registry)

    def _histogram(self, name: str, text: str) -> Histogram:
        name = f"logitgate_{name}_seconds"
        return Histogram(name, text, ["model"], registry=self.registry, buckets=_SECONDS)


class _State(Collector):
    """The gauges, which are read at each scrape and so can't drift."""

    def __init__(self, registry: Registry, admission: Admission) -> None:
        self._registry = registry
        self._admission = admission

    def collect(self) -> Iterator[GaugeMetricFamily]:
        running = _gauge("requests_running", "Requests that a backend has begun")
        waiting = _gauge("requests_waiting", "Requests admitted and not yet begun")
        cache = _gauge("cache_tokens", "The local engine's cache: held, reusable or free", "state")
        upstream = _gauge("upstream_up", "Whether a replica is in its pool", "replica")
        for name, model in self._registry.models.items():
            if name != self._registry.first_name(name):
                continue
            admitted = self._admission.by_model[name]
            started = sum(record.ticket.started_at is not None for record in admitted)
            running.add_metric([name], started)
            waiting.add_metric([name], len(admitted) - started)
            if isinstance(model.backend, Caching):
                for state, tokens in asdict(model.backend.cache_use()).items():
                    cache.add_metric([name, state], tokens)
            if isinstance(model.backend, Replicated):
                for number, is_up in enumerate(model.backend.replicas_up(), 1):
                    upstream.add_metric([name, str(number)], is_up)
        yield from (running, waiting, cache, upstream)


def _gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"logitgate_{name}", text, labels=["model", *labels])
