"""What /metrics reports."""

from collections.abc import Callable
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from tokenrail.types.results import Output

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Metrics:
    def __init__(self, running: Callable[[], int], waiting: Callable[[], int]) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        own: dict[str, Any] = {"namespace": "tokenrail", "registry": registry}
        self.responses = Counter("requests", "HTTP responses", ["status"], **own)
        self.outputs = Counter("outputs", "Finished samples", ["finish_reason", "valid"], **own)
        self.prompt_tokens = Counter("prompt_tokens", "Tokens of prompts", **own)
        self.output_tokens = Counter("generation_tokens", "Tokens of outputs", **own)
        self.seconds = Histogram(
            "output_seconds", "Time to a sample's end", buckets=_SECONDS, **own
        )
        Gauge("running", "Samples in the batch", **own).set_function(running)
        Gauge("waiting", "Samples in the queue", **own).set_function(waiting)

    def count_output(self, output: Output, seconds: float) -> None:
        self.outputs.labels(output.finish_reason, str(output.valid).lower()).inc()
        self.seconds.observe(seconds)
