"""A small model guesses, under the same masks and with the same random numbers as the target."""

from collections.abc import Hashable

from tokenrail.runner.base import Runner, Slot
from tokenrail.sampling.draws import Draws
from tokenrail.sampling.masks import MaskTable
from tokenrail.speculation.drafter import Drafter, Question
from tokenrail.types.backend import BackendType


class ModelDrafter(Drafter):
    """Guesses with a smaller model."""

    def __init__(self, runner: Runner, backend: BackendType, *limits: int) -> None:
        super().__init__(*limits)
        self._runner, self._backend = runner, backend
        self._masks = MaskTable(runner.device)
        self._slots: dict[Hashable, Slot] = {}

    def guess(self, questions: list[Question]) -> list[int | None]:
        runner = self._runner
        for sequence, row, _ in questions:
            is_new = sequence not in self._slots
            if is_new:
                self._slots[sequence] = runner.open(row.tokens[: row.prompt_length])
            slot = self._slots[sequence]
            kept = min(len(slot.tokens), row.length - 1)
            while slot.tokens[:kept] != row.tokens[:kept]:
                kept -= 1
            runner.rewind(slot, kept)
            runner.queue(slot, row.tokens[len(slot.tokens) : row.length], [row.length - 1])
            if is_new:
                runner.share_prefix(slot, row.prompt_length)
        rows = [question.row for question in questions]
        draws = Draws(runner.run(), rows, self._masks, self._backend, with_reports=False)
        return [token if token >= 0 else None for token in draws.fetch().tokens]

    def forget(self, sequence: Hashable) -> None:
        if slot := self._slots.pop(sequence, None):
            self._runner.close(slot)

    def forget_prefixes(self) -> None:
        self._runner.forget_prefixes()

    def catch_up_with_model(self) -> None:
        if successor := self._runner.successor():
            self._runner, self._masks = successor, MaskTable(successor.device)

    def reset(self) -> None:
        self._slots.clear()
        self._runner.reset()
