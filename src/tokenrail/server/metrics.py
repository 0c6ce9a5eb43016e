"""What /metrics reports."""

from collections.abc import Callable
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from tokenrail.types.results import Output

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Metrics:
    """The server's Prometheus counters and gauges."""

    def __init__(self, running: Callable[[], int], waiting: Callable[[], int]) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        common: dict[str, Any] = {"namespace": "tokenrail", "registry": registry}
        self.responses = Counter("requests", "HTTP responses", ["status"], **common)
        self.outputs = Counter("outputs", "Finished samples", ["finish_reason", "valid"], **common)
        self.prompt_tokens = Counter("prompt_tokens", "Tokens of prompts", **common)
        self.output_tokens = Counter("generation_tokens", "Tokens of outputs", **common)
        self.seconds = Histogram(
            "output_seconds", "Time to a sample's end", buckets=_SECONDS, **common
        )
        Gauge("running", "Samples in the batch", **common).set_function(running)
        Gauge("waiting", "Samples in the queue", **common).set_function(waiting)

    def count_output(self, output: Output, seconds: float) -> None:
        self.outputs.labels(output.finish_reason, str(output.valid).lower()).inc()
        self.seconds.observe(seconds)
