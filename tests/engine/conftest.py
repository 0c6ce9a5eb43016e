import threading

import pytest

from tokenrail import pacing
from tokenrail.cursor.cursor import Cursor


class SlowMasks:
    """Any mask after the text "slow" takes until `release`, or until its request is cancelled."""

    def __init__(self):
        self.entered, self.release, self.left = (threading.Event() for _ in range(3))

    def hold(self):
        self.entered.set()
        try:
            while not self.release.wait(0.001):
                pacing.checkpoint()
        finally:
            self.left.set()


@pytest.fixture
def slow_masks(monkeypatch):
    slow, fill = SlowMasks(), Cursor.fill

    def slow_fill(cursor, words):
        if cursor._parse.text.startswith(b"slow"):
            slow.hold()
        fill(cursor, words)

    monkeypatch.setattr(Cursor, "fill", slow_fill)
    monkeypatch.setattr(Cursor, "known_mask", lambda cursor: None)
    monkeypatch.setattr(Cursor, "takes_steps", False)
    yield slow
    slow.release.set()
