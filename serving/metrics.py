"""What `/metrics` shows."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from fxlathe.generation.scheduling.scheduler import Scheduler

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "fxlathe_requests",
            "Requests that have ended. The status 499 is for a client that went away.",
            ("route", "status"),
            registry=registry,
        )
        self.tokens = Counter(
            "fxlathe_tokens",
            "Tokens of prompts, those of them that were cached, and new ones.",
            ("kind",),
            registry=registry,
        )
        self.first_token = Histogram(
            "fxlathe_first_token_seconds",
            "From a request to its first token.",
            buckets=_SECONDS,
            registry=registry,
        )
        self.duration = Histogram(
            "fxlathe_request_seconds",
            "From a request to its end.",
            ("route",),
            buckets=_SECONDS,
            registry=registry,
        )

    def watch(self, scheduler: Scheduler) -> None:
        for name, meaning, read in (
            ("running", "Answers that are being written.", lambda: scheduler.running),
            ("waiting", "Answers that wait to start.", lambda: len(scheduler.waiting)),
            ("state_bytes", "Set aside for running answers.", lambda: scheduler.nbytes),
            ("cached_bytes", "Held for finished texts.", lambda: scheduler.prefixes.nbytes),
        ):
            Gauge(f"fxlathe_{name}", meaning, registry=self.registry).set_function(read)
        self.registry.register(_Preemptions(scheduler))


class _Preemptions(Collector):
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def collect(self) -> list[CounterMetricFamily]:
        meaning = "Times that an answer gave up its state for want of memory."
        return [CounterMetricFamily("fxlathe_preemptions", meaning, self._scheduler.preempted)]
