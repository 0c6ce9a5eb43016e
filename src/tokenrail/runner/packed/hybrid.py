"""The packed runner for a model with recurrent layers, whose states cannot go back token by token.

A slot keeps a few of its states. To rewind is to go back to the last of them that is early enough;
the engine then queues the tokens after it again.
"""

from dataclasses import dataclass

import torch

from tokenrail.kernels.attention import Span
from tokenrail.runner.base import FEW_TOKENS, Slot
from tokenrail.runner.packed.forward_pass import Pass
from tokenrail.runner.packed.model import PackedModel
from tokenrail.runner.packed.recurrent import Segment, State, rounds_of
from tokenrail.runner.packed.runner import PackedRunner
from tokenrail.runner.stock import caches as stock_caches

_CACHED_STATES = 8
# Its first, and the two latest.
_STATES_IN_A_SLOT = 3


@dataclass
class _History:
    # In order of length. The last is that of all the slot's tokens.
    states: list[State]
    # The length of a prefix that other slots have too.
    shared: int


class HybridRunner(PackedRunner):
    def __init__(self, model: PackedModel) -> None:
        super().__init__(model)
        self._histories: dict[Slot, _History] = {}
        self._cached: list[tuple[list[int], State]] = []
        self._segments: list[Segment] = []
        self._rows = 0

    def end_trial(self) -> None:
        layers = self._cached[0][1].layers.values()
        states = (state[0] for row in layers for state in stock_caches.states_of(row.layer))
        # A pass also holds a slot's last state twice more: as it was, and joined to the others.
        slot_bytes = (_STATES_IN_A_SLOT + 2) * sum(state.nbytes for state in states)
        super().end_trial()
        self.slot_cells = slot_bytes // max(self._cache.cell_bytes, 1)
        self.splits_prompts = all(mixer.continues for mixer in self._model.mixers.values())

    def open(self, prompt: list[int], shared: int = 0) -> Slot:
        slot = super().open(prompt)
        # A mixer that cannot continue would have to read the rest one token at a time.
        least = 0 if self.splits_prompts else len(prompt) - FEW_TOKENS
        shared = max(shared, len(slot.tokens))
        usable = [
            state
            for tokens, state in self._cached
            if state.length >= least and tokens == slot.tokens[: state.length]
        ]
        first = max(usable, key=lambda state: state.length, default=State(0))
        super().rewind(slot, first.length)
        self._histories[slot] = _History([first], shared if shared >= least else 0)
        return slot

    def queue(self, slot: Slot, tokens: list[int], wanted: list[int]) -> None:
        history, start = self._histories[slot], len(slot.tokens)
        super().queue(slot, tokens, wanted)
        # Guesses follow the first wanted position, and may have to be taken back.
        cuts = {history.shared, len(slot.tokens), *(position + 1 for position in wanted[:1])}
        for cut in sorted(cut for cut in cuts if start < cut <= len(slot.tokens)):
            before, after = history.states[-1], State(cut)
            self._segments.append(Segment(before, after, self._rows + before.length - start))
            history.states.append(after)
            if cut == history.shared:
                self._remember(slot, after)
        del history.states[1 : 1 - _STATES_IN_A_SLOT]
        self._rows += len(tokens)

    def share_prefix(self, slot: Slot, length: int) -> None:
        super().share_prefix(slot, length)
        for state in self._histories[slot].states:
            if state.length == length:
                self._remember(slot, state, is_shared=False)

    def _remember(self, slot: Slot, state: State, is_shared: bool = True) -> None:
        """A whole prompt may never come again, so it does not push out a shared prefix."""
        entry = slot.tokens[: state.length], state
        if is_shared:
            self._cached = [entry, *self._cached][:_CACHED_STATES]
        else:
            self._cached = [*self._cached[: _CACHED_STATES - 1], entry]

    def rewind(self, slot: Slot, length: int) -> None:
        history = self._histories[slot]
        history.states = [each for each in history.states if each.length <= length] or [State(0)]
        super().rewind(slot, history.states[-1].length)

    def close(self, slot: Slot) -> None:
        super().close(slot)
        del self._histories[slot]

    def forget_prefixes(self) -> None:
        super().forget_prefixes()
        self._cached = []

    def reset(self) -> None:
        super().reset()
        self._histories, self._segments, self._rows = {}, [], 0

    def _new_pass(self, attention: object, cells: torch.Tensor, spans: list[Span]) -> Pass:
        this = super()._new_pass(attention, cells, spans)
        this.rounds, self._segments, self._rows = rounds_of(self._segments, self.device), [], 0
        return this
