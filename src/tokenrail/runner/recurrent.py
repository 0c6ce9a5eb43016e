"""A paged cache for a model with recurrent layers, whose states cannot go back token by token.

A slot keeps a few of its states. To rewind is to go back to the last of them that is early enough;
the engine then queues the tokens after it again. A cached prefix is of use only as far as there is
a state for it.
"""

import weakref
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tokenrail.runner.base import FEW_TOKENS, Slot
from tokenrail.runner.paged import PagedRunner
from tokenrail.runner.prefixes import Node

_CACHED_STATES = 8
# Its first, and the two latest.
STATES_IN_A_SLOT = 3


@dataclass(eq=False)
class State:
    """All mixers' states after `length` tokens. A pass fills it once, and then it never changes."""

    length: int
    # In whatever form the runner keeps them.
    layers: Any = field(default_factory=dict)


class Segment(NamedTuple):
    """The tokens that lead from one state to the next, from `row` of the pass on."""

    before: State
    after: State
    row: int


@dataclass
class _History:
    # In order of length. The last is that of all the slot's tokens.
    states: list[State]
    # The lengths at which other slots will want to begin.
    branches: set[int]


class RecurrentRunner(PagedRunner):
    """Keeps the states. A subclass also derives from a runner, and computes each `Segment`."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._histories: dict[Slot, _History] = {}
        # A prefix has its state for as long as a slot or `_cached` does.
        self._states: weakref.WeakValueDictionary[Node, State] = weakref.WeakValueDictionary()
        self._cached: list[State] = []
        self._segments: list[Segment] = []
        self._rows = 0

    def shares_cells(self, length: int) -> bool:
        return self.splits_prompts

    def cached_length(self, prompt: np.ndarray) -> int:
        return self._latest_state(*self._prefixes.match(prompt[:-1]), len(prompt)).length

    def open(self, prompt: list[int], *shared_lengths: int) -> Slot:
        slot = super().open(prompt)
        common = len(slot.tokens)
        first = self._latest_state(self._prefixes.node_of(slot), common, len(prompt))
        if first in self._cached:
            self._keep(first)
        # A prompt that ends with a shared prefix has to read that one's last token itself.
        branches = {length - 1 for length in shared_lengths}
        if common - first.length > FEW_TOKENS:
            branches.add(common)
        super().rewind(slot, first.length)
        earliest = self._earliest_start(len(prompt))
        self._histories[slot] = _History([first], {each for each in branches if each >= earliest})
        return slot

    def _earliest_start(self, prompt_length: int) -> int:
        """The shortest prefix that is worth beginning from."""
        if self.splits_prompts:
            return 0
        # A mixer that cannot continue has to read the rest one token at a time.
        return prompt_length - max(FEW_TOKENS, prompt_length // 32)

    def _latest_state(self, last: Node, common: int, prompt_length: int) -> State:
        """The state to begin from, for a prompt whose `common` cached tokens end in `last`."""
        earliest = self._earliest_start(prompt_length)
        for node in last.lineage():
            if earliest <= node.end <= common and (state := self._states.get(node)):
                return state
        return State(0)

    def queue(self, slot: Slot, tokens: list[int], wanted: list[int]) -> None:
        history, start = self._histories[slot], len(slot.tokens)
        super().queue(slot, tokens, wanted)
        # Guesses follow the first wanted position, and may have to be taken back.
        cuts = {*history.branches, len(slot.tokens), *(position + 1 for position in wanted[:1])}
        for cut in sorted(cut for cut in cuts if start < cut <= len(slot.tokens)):
            before, after = history.states[-1], State(cut)
            self._segments.append(Segment(before, after, self._rows + before.length - start))
            history.states.append(after)
            if cut in history.branches:
                self._keep(self._share_state(slot, after))
        del history.states[1 : 1 - STATES_IN_A_SLOT]
        self._rows += len(tokens)

    def share_prefix(self, slot: Slot, length: int) -> None:
        for state in self._histories[slot].states:
            if state.length == length:
                # A whole prompt may never come again, so it does not push out a shared prefix.
                if (shared := self._share_state(slot, state)) not in self._cached:
                    self._cached = [*self._cached[: _CACHED_STATES - 1], shared]
                return
        super().share_prefix(slot, length)

    def _share_state(self, slot: Slot, state: State) -> State:
        """Put the slot's tokens up to `state` into the tree, and return their state there."""
        super().share_prefix(slot, state.length)
        return self._states.setdefault(self._prefixes.node_of(slot), state)

    def _keep(self, state: State) -> None:
        others = [each for each in self._cached if each is not state]
        self._cached = [state, *others][:_CACHED_STATES]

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

    def _take_segments(self) -> list[Segment]:
        """Hand over the segments of this pass. Each comes after the one that it continues."""
        segments, self._segments, self._rows = self._segments, [], 0
        return segments
