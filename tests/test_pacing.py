import contextlib
import threading

import pytest

from tests.support import BYTES, walks
from tokenrail import JsonSchema, compile_constraint, pacing


class CancelledLater(pacing.Job):
    def __init__(self, checkpoints):
        self.checkpoints, self.background_from = checkpoints, float("inf")

    @property
    def is_cancelled(self):
        self.checkpoints -= 1
        return self.checkpoints < 0


def test_a_cancelled_compile_leaves_the_schema_whole():
    """Each attempt has a schema of its own, and is cancelled one checkpoint later."""
    text = '{"kids": [{"n": "ab"}, {"n": 1}], "n": 2}'
    for checkpoints in range(10_000):
        number = {"oneOf": [{"type": "integer"}, {"pattern": "^ab$", "type": "string"}]}
        kids = {"items": {"$ref": "#"}, "minItems": 2, "uniqueItems": True, "type": "array"}
        schema = {"type": "object", "properties": {"kids": kids, "n": number}, "required": ["n"]}
        constraint, job = JsonSchema(schema | {"title": str(checkpoints)}), CancelledLater(10**9)
        with job.running(), contextlib.suppress(pacing.Cancelled):
            job.checkpoints = checkpoints * 3
            walks(constraint, text)
        assert walks(constraint, text) and not walks(constraint, '{"n": "a"}')
        if job.checkpoints >= 0:
            break
    assert checkpoints > 20


def test_a_slow_property_holds_up_no_other_instance():
    entered, release = threading.Event(), threading.Event()

    class Lazy:
        def __init__(self, is_slow):
            self.is_slow = is_slow

        @pacing.cached_property
        def value(self):
            entered.set()
            return not self.is_slow or release.wait(10)

    slow = threading.Thread(target=lambda: Lazy(True).value)
    slow.start()
    entered.wait()
    assert Lazy(False).value and slow.is_alive()
    release.set()


def test_a_cancelled_job_stops_a_compile():
    job = pacing.Job()
    job.is_cancelled = True
    with job.running(), pytest.raises(pacing.Cancelled):
        compile_constraint({"type": "string", "title": "cancelled"}, BYTES)
