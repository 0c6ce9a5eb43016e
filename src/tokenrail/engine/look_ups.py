"""The quick way through steps that a state table knows, for a draft of a single draw.

The device waits for a look-up, so that changes only what the next pass needs: the tokens and the
row. The text, the trace and the cursor fall behind, and are brought up to date in one go.
"""

import enum

from tokenrail.cursor.states import Step
from tokenrail.engine.draft import Draft
from tokenrail.kernels.options import NO_TOKEN
from tokenrail.sampling.draws import chance_and_kept


class Progress(enum.Enum):
    """What came of a look-up."""

    GOING_ON = "The draft is ready for the next pass."
    ENDING = "The output needs no more passes, if it is valid. The draft is left to `commit`."
    UNKNOWN = "Nothing has changed. The draft is left to `read` and `commit`."


GOING_ON, ENDING, UNKNOWN = Progress


class LookUps:
    """Takes a draft from draw to draw. Whatever else reads its sequence must `write_back` first."""

    __slots__ = ("_draft", "_figures", "_known", "_room", "_row", "_state", "_steps")

    def __init__(self, draft: Draft) -> None:
        self._draft, self._row, self._room = draft, draft.rows[0], draft.room
        self._state = cursor.state if (cursor := draft.sequence.cursor) else None
        self._known = cursor.table.steps if cursor else {}
        # Since the last `write_back`: the steps, and the three figures of each one's draw.
        self._steps: list[Step] = []
        self._figures: list[float] = []

    def take(self, token: int, logit: float, total: float, allowed: float) -> Progress:
        """Commit a drawn token and all that it forces, if that takes no real work.

        The figures are those that `chance_and_kept` takes.
        """
        if (state := self._state) is None:
            return self._take_unconstrained(token)
        step = self._known.get(state.number + token)
        if step is None or (room := self._room - len(step.tokens)) <= 0:
            return UNKNOWN
        draft, row = self._draft, self._row
        self._room, self._state = room, step.state
        self._steps.append(step)
        self._figures += (logit, total, allowed)
        draft.sequence.unchanged = row.length
        row.tokens += step.tokens
        if step.is_last:
            draft.drop_places()
            return ENDING
        row.length, draft.likely, draft.is_open = len(row.tokens), step.likely, True
        if mask := step.state.mask:
            row.mask, row.mask_number = mask.words, mask.number
        else:
            draft.is_filled = False
        return GOING_ON

    def _take_unconstrained(self, token: int) -> Progress:
        draft, row = self._draft, self._row
        if token == NO_TOKEN:
            return UNKNOWN
        if self._room == 1 or token in draft.sequence.request.stop_ids:
            draft.last_place.token = token
            return ENDING
        draft.sequence.unchanged, draft.is_open = row.length, True
        row.tokens.append(token)
        row.length += 1
        self._room -= 1
        return GOING_ON

    def write_back(self) -> None:
        """Bring the sequence and its cursor up to their tokens."""
        sequence, figures = self._draft.sequence, self._figures
        if not (tokens := sequence.tokens[len(sequence.request.prompt) + sequence.length :]):
            return
        sequence.spell(
            tokens, self._steps, map(chance_and_kept, figures[::3], figures[1::3], figures[2::3])
        )
        self._steps, self._figures = [], []
        self.move_cursor()

    def move_cursor(self) -> None:
        """Bring the cursor alone up to the tokens, which is all that a mask or a new step needs."""
        sequence = self._draft.sequence
        if (cursor := sequence.cursor) and self._state:
            read = len(sequence.request.prompt) + len(cursor.tokens)
            if tokens := sequence.tokens[read:]:
                cursor.skip_to(self._state, tokens)

    def learn(self) -> bool:
        """After `Draft.read`: work out the drawn token's step, and take it if it can be shared.

        Returns whether the draft is then ready for the next pass. If not, it is left to `commit`.
        """
        draft, cursor = self._draft, self._draft.sequence.cursor
        if not (cursor and draft.rows):
            return False
        place = draft.last_place
        if place.token is None or place.chance is None:
            return False
        self.move_cursor()
        length = len(cursor.tokens)
        cursor.learn_step(place.token)
        # That may have compiled a part of the schema that needs a validator.
        progress = self.take(place.token, *place.figures) if cursor.takes_steps else UNKNOWN
        if progress is UNKNOWN:
            cursor.rollback(len(cursor.tokens) - length)
        elif progress is GOING_ON:
            place.token = place.chance = None
        return progress is GOING_ON
