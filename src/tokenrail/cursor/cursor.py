"""One output's place in its constraint: what is allowed, what is forced, and how it can end."""

import bisect
import copy
import enum
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from tokenrail.bitmask import allow, allowed_among, allows, forbid
from tokenrail.cursor import budget, checks
from tokenrail.cursor.budget import BudgetSieve, Planner
from tokenrail.cursor.jump import NO_JUMP, Jump
from tokenrail.cursor.mask_source import Follower, MaskSource
from tokenrail.cursor.options import HEALING_SURCHARGE, UNLIMITED, CursorOptions
from tokenrail.cursor.parse import Parse
from tokenrail.cursor.rescue import Rescuer, Rewrite
from tokenrail.grammar import limits
from tokenrail.grammar.core import completion
from tokenrail.grammar.core.completion import Effort
from tokenrail.grammar.core.machine import Position, Threads
from tokenrail.grammar.core.recognizer import Recognizer
from tokenrail.grammar.core.words import Words
from tokenrail.grammar.masks.scanner import Scanner
from tokenrail.grammar.masks.scans import Branch

_MOST_BLIND_RETREATS = 64
# After each, the model may write up to the budget again.
_MOST_RESCUES = 4
# A stream looks for a plan again after one token for each this many bytes that the search read.
_PLANNED_BYTES_PER_TOKEN = 128
_Result = TypeVar("_Result")


def _planning(function: Callable[..., _Result], *arguments: object) -> _Result:
    """Call `function` within the limit on the work of plans and run-time checks."""
    return limits.within_work("to find a way to end", limits.PLAN_WORK, function, *arguments)


class Mode(enum.Enum):
    """How far the budget binds the masks. A cursor only moves down this list."""

    FREE = "The masks ignore the budget, so an output that fits is never touched."
    CLOSING = "The masks allow only tokens after which a plan still fits."
    FOLLOWING = "The masks lost their plan, so the last one that was known is forced."


class _Plan(NamedTuple):
    """Tokens that complete the output after its first `length` tokens, within the budget."""

    length: int
    tokens: list[int]


class _Mask(NamedTuple):
    """A mask that a sieve narrowed, kept so that `accept` agrees with it."""

    position: Position
    words: np.ndarray
    sieve: BudgetSieve | None
    # As it would be without the budget, if that took part.
    unbudgeted: np.ndarray | None


class _Scanned(NamedTuple):
    """The scanner's result for a parser state, before run-time checks and the budget."""

    threads: Threads
    words: np.ndarray
    branches: list[Branch]
    has_checks: bool


class Cursor:
    """Tracks one output through its constraint: fills masks, accepts tokens and finds forced ones.

    `accept` takes exactly the tokens that `fill` allows, unless another back end allows fewer.

    A host that cannot take tokens back starts it `CLOSING`. The engine starts it `FREE`, and calls
    `retreat` if the output meets its budget or a dead end.
    """

    def __init__(
        self,
        recognizer: Recognizer,
        scanner: Scanner,
        source: MaskSource | None,
        options: CursorOptions,
        mode: Mode = Mode.FREE,
    ) -> None:
        self._recognizer, self._scanner, self._options = recognizer, scanner, options
        self._vocabulary = scanner.vocabulary
        self._parse = Parse(recognizer, options.begun)
        self._planner = Planner(recognizer, self._vocabulary)
        self._follower = Follower(source) if source else None
        may_rescue = options.must_finish and (options.is_json or options.call_start)
        self._rescuer = Rescuer(options, self._planner, self._vocabulary) if may_rescue else None
        # What the last retreat set the output to be, if anything. Its rest is forced.
        self.rewrite: Rewrite | None = None
        self.mode = mode
        self.tokens: list[int] = []
        # No retreat goes back past this many tokens.
        self.settled = 0
        # Whether a retreat was for lack of room.
        self.was_cut_short = False
        self._plan: _Plan | None = None
        # The tokens that led nowhere, by the length at which they were written.
        self._bans: dict[int, tuple[int, ...]] = {}
        self._retreats = self._rescues = self._next_settling = self._last_ample = 0
        self._scanned: _Scanned | None = None
        # The last mask that a sieve narrowed.
        self._mask: _Mask | None = None
        # The last position at which none had to.
        self._unsieved: Position | None = None

    @property
    def is_whole(self) -> bool:
        """Whether the output is valid as it stands. It is not once the stop token is taken."""
        return self._parse.is_whole

    @property
    def can_go_on(self) -> bool:
        return bool(self._parse.position.threads)

    @property
    def room(self) -> int:
        """How many more tokens fit. What they repeat of the prompt is not counted."""
        used, healed, ends = len(self.tokens), self._options.healed_size, self._parse.lengths
        if healed and (joint := bisect.bisect_left(ends, healed)) < len(ends):
            unhealed = self._vocabulary.fewest_tokens(bytes(self._parse.text[healed : ends[joint]]))
            used += len(unhealed or ()) - joint
        elif healed:
            used = HEALING_SURCHARGE
        return self._options.max_tokens - used

    @property
    def _room_to_plan(self) -> int:
        return self.room if self._options.must_finish else UNLIMITED

    def fill(self, words: np.ndarray) -> None:
        """Overwrite the int32 array `words` with the mask of the next token."""
        if len(words) > self._vocabulary.words:
            words[self._vocabulary.words :] = 0
            words = words[: self._vocabulary.words]
        self._fill_native(words)
        if self._follower:
            self._follower.narrow(words, len(self.tokens))
        if self._parse.position.is_final and self.is_whole:
            self._vocabulary.allow_stop(words)
        elif self._recognizer.token_names:
            for token in filter(self._parse.may_stop_with, self._vocabulary.stop_ids):
                allow(words, token)

    def _fill_native(self, words: np.ndarray) -> None:
        """Write the native parser's mask, without the stop tokens."""
        position = self._parse.position
        if self._mask and self._mask.position is position:
            words[:] = self._mask.words
            return
        if self.mode is Mode.FOLLOWING:
            words.fill(0)
            for token in (self._known_plan() or ())[:1]:
                allow(words, token)
            return
        branches, has_checks = self._scan(words)
        needs_proof, is_sieved = self._recognizer.needs_proof(), False
        if has_checks or needs_proof:
            is_sieved = _planning(self._apply_checks, words, branches, needs_proof)
        for token in self._bans.get(len(self.tokens), ()) if self._bans else ():
            forbid(words, token)
        if self.rewrite and (ahead := self._rewrite_ahead()):
            self._keep_to(ahead, words)
        is_near = self.mode is Mode.CLOSING and not _planning(self._are_far, branches)
        unbudgeted = words.copy() if is_near else None
        sieve = _planning(self._fit_to_budget, words, branches) if is_near else None
        if is_sieved or sieve:
            self._mask = _Mask(position, words.copy(), sieve, unbudgeted)
        else:
            self._unsieved = position

    def _apply_checks(self, words: np.ndarray, branches: list[Branch], needs_proof: bool) -> bool:
        """Drop the tokens that fail a check or lead to a dead end. True if a sieve had to look."""
        checks.forbid_failing(words, branches, self._scanner, self._parse, needs_proof)
        return checks.forbid_dead_ends(words, branches, self._scanner, self._parse)

    def _scan(self, words: np.ndarray) -> tuple[list[Branch], bool]:
        """Write the mask as if every check passed.

        Returns its branches, and whether any has a check.
        """
        threads, last = self._parse.position.threads, self._scanned
        # Inside a string, token after token leaves the parser as it was.
        if last and last.threads == threads:
            words[:] = last.words
            return last.branches, last.has_checks
        words.fill(0)
        branches, has_checks = self._scanner.allow(words, threads)
        if len(threads) == 1 and branches[0].scan.words is not None:
            self._scanned = _Scanned(threads, words.copy(), branches, has_checks)
        return branches, has_checks

    def unbudgeted_mask(self) -> np.ndarray | None:
        """The last `fill`'s mask before the budget narrowed it, or None if it did not."""
        mask = self._mask
        return mask.unbudgeted if mask and mask.position is self._parse.position else None

    def _rewrite_ahead(self) -> bytes:
        """The bytes of the current rewrite that are still to be written."""
        text, rewrite = self._parse.text, self.rewrite.text if self.rewrite else b""
        return (
            rewrite[len(text) :] if len(text) < len(rewrite) and rewrite.startswith(text) else b""
        )

    def _keep_to(self, data: bytes, words: np.ndarray) -> None:
        """Narrow `words` to the tokens that spell `data`, unless that would leave none."""
        lexeme = Words([(data[: self._vocabulary.longest], 0)]).offering()
        kept = allowed_among(
            words, np.array(self._scanner.tokens_along(lexeme, self._vocabulary.trie), np.int32)
        )
        if kept:
            words.fill(0)
            for token in kept:
                allow(words, token)

    def _are_far(self, branches: list[Branch]) -> bool:
        """Whether the budget is far enough that every token of `branches` leaves room to end."""
        # After a retreat the model would only walk into the same check again.
        return budget.are_far(branches, self._scanner, self._room_to_plan - 1, bool(self._retreats))

    def _fit_to_budget(self, words: np.ndarray, branches: list[Branch]) -> BudgetSieve:
        """Narrow `words` to the tokens after which a plan still fits the budget."""
        room, is_wary = self._room_to_plan - 1, bool(self._retreats)
        sieve = BudgetSieve(self._scanner, self._parse, self._planner, room, is_wary)
        plan, unbudgeted = self._known_plan(), words.copy()
        if plan is None:
            plan = self.remember(self._search(Effort(budget.TRIES_PER_PLAN)))
        if plan is not None:
            sieve.hint = self._spell(plan)
        sieve.narrow(words, branches)
        # The sieve may overlook the plan, and this keeps the mask from being empty.
        if plan and allows(unbudgeted, plan[0]):
            allow(words, plan[0])
        elif not words.any() and not self._may_stop():
            words[:] = unbudgeted
        return sieve

    def _may_stop(self) -> bool:
        return self.is_whole or any(map(self._parse.may_stop_with, self._vocabulary.stop_ids))

    def accept(self, token: int) -> bool:
        """Take `token` if it is allowed here. Otherwise nothing changes."""
        vocabulary, parse, length = self._vocabulary, self._parse, len(self.tokens)
        if not 0 <= token < vocabulary.size or token in self._bans.get(length, ()):
            return False
        goes_on, plan = token not in vocabulary.stop_ids, self._plan and self._known_plan()
        is_unsieved = parse.position is self._unsieved
        if not self._push(token):
            return False
        if plan and plan[0] == token:
            self.remember(plan[1:])
        elif goes_on and not is_unsieved and not self._is_plainly_alive():
            self._pop(1)
            if not self._push_if_in_mask(token):
                return False
        if self._follower and goes_on:
            self._follower.accept(token, length)
        return True

    def _push_if_in_mask(self, token: int) -> bool:
        """Take `token` if the mask allows it, and keep the plan that got it into the mask."""
        words = np.empty(self._vocabulary.words, np.int32)
        self._fill_native(words)
        if not allows(words, token):
            return False
        mask = self._mask if self._mask and self._mask.position is self._parse.position else None
        plan = self._known_plan()
        self._push(token)
        if plan and plan[0] == token:
            self.remember(plan[1:])
        elif mask and mask.sieve:
            _planning(self._adopt, mask.sieve.ending_after(token))
        return True

    def _is_plainly_alive(self) -> bool:
        """Whether every mask would have allowed the last token, so that none need be asked."""
        position = self._parse.position
        if self.mode is Mode.FREE:
            return position.is_final or not all(
                map(checks.may_be_dead_end, position.threads.values())
            )
        alive = {
            state: thens
            for state, thens in position.threads.items()
            if not checks.may_be_dead_end(thens)
        }
        is_wary = bool(self._retreats)
        size = _planning(budget.reserve_at, Position(alive, position.is_final), is_wary)
        return self.mode is Mode.CLOSING and size <= self._room_to_plan

    def _adopt(self, ending: bytes | None) -> None:
        """Make `ending` the plan. If a validator reads it, it was proven only for a like token."""
        position, text = self._parse.position, self._parse.text
        has_checks = self._recognizer.needs_proof() or any(
            then.pending for thens in position.threads.values() for then in thens
        )
        if ending is not None and (
            not has_checks or self._planner.is_ending(position, text, ending)
        ):
            self.remember(self._vocabulary.fewest_tokens(ending))

    def rollback(self, count: int) -> None:
        """Undo the last `count` tokens."""
        kept, plan = len(self.tokens) - count, self._plan
        undone = self._pop(count)
        if plan and plan.length > kept:
            self._plan = _Plan(kept, undone[: plan.length - kept] + plan.tokens)
        if self._follower:
            self._follower.rollback_to(kept)

    def fork(self) -> "Cursor":
        """An independent cursor at the same place."""
        twin = copy.copy(self)
        twin._parse, twin.tokens, twin._bans = self._parse.fork(), [*self.tokens], {**self._bans}
        twin._follower = self._follower and self._follower.fork()
        return twin

    def forced(self) -> Jump:
        """The tokens that need no draw. `accept` may still refuse one, for lack of room."""
        options, parse = self._options, self._parse
        stop = () if options.stop_token is None else (options.stop_token,)
        if self.mode is Mode.FOLLOWING:
            return Jump((*(self._known_plan() or ()), *stop))
        if options.jumper and not self.can_go_on:
            return Jump(stop)
        has_thought_enough = (
            options.thinking_budget is not None and len(self.tokens) >= options.thinking_budget
        )
        if has_thought_enough and options.is_thinking(parse.text):
            return Jump(_planning(self._tokens_through, options.think_close))
        if options.jumper is None:
            return NO_JUMP
        forced, next_bytes = parse.forced_bytes(self._rewrite_ahead())
        previous = self._spell(self.tokens[-1:]) or options.previous
        # The shared cache must not keep the words of a source.
        jump = options.jumper.jump_once if self._recognizer.scope else options.jumper.jump
        return jump(previous, forced, next_bytes) if forced else NO_JUMP

    def _tokens_through(self, marker: bytes) -> tuple[int, ...]:
        """The fewest tokens after which the output ends with `marker`."""
        tail = bytes(self._parse.text[-len(marker) :])
        for ending in completion.completions(self._parse.position.threads):
            if (place := (tail + ending).find(marker)) >= 0:
                through = (tail + ending)[len(tail) : place + len(marker)]
                return tuple(self._vocabulary.fewest_tokens(through) or ())
        return ()

    def settle(self) -> int:
        """Mark as final the tokens that are cheaply known never to be taken back.

        Returns their number.
        """
        return _planning(self._settle)

    def _settle(self) -> int:
        length, position = len(self.tokens), self._parse.position
        if rescuer := self._active_rescuer():
            if length >= self._next_settling:
                has_ample_room = rescuer.has_ample_room(self._parse, self.room)
                self._last_ample = length if has_ample_room else self._last_ample
                self._put_off_settling()
            rescuer.skip_required_repeat(self._parse)
            self.settled = max(self.settled, rescuer.floor(self._parse, self._last_ample))
            return self.settled
        needs_proof = self._recognizer.needs_proof()
        is_far = not needs_proof and budget.reserve_at(position, True) <= self._room_to_plan
        if is_far or self._known_plan() is not None:
            self.settled = length
        elif length >= self._next_settling:
            # With no effort, `retreat` is sure to find the same plan.
            if self._search(Effort(0)) is not None:
                self.settled = length
            self._put_off_settling()
        return self.settled

    def _put_off_settling(self) -> None:
        """Wait longer before the next search for a plan, the more bytes this one had to read."""
        read = budget.reserve_at(self._parse.position, False)
        if read > self.room:
            read = min(read, self._options.max_tokens * 4)
            self._next_settling = len(self.tokens) + read // _PLANNED_BYTES_PER_TOKEN

    def _active_rescuer(self) -> Rescuer | None:
        return self._rescuer if self.mode is Mode.FREE and self._rescues < _MOST_RESCUES else None

    def retreat(self) -> bool:
        """Go back from a dead end or a spent budget to where the output can finish.

        Returns False if there is no such place.
        """
        most = limits.PLAN_WORK + limits.WORK_PER_TOKEN_UNDONE * len(self.tokens)
        return limits.within_work("to find a way to end", most, self._retreat)

    def _retreat(self) -> bool:
        is_out_of_room = self.room <= 0
        self._mask = self._unsieved = self.rewrite = None
        if is_out_of_room and self._rescue():
            return True
        self._retreats += 1
        if self.mode is not Mode.FOLLOWING and self._go_back_to_plan():
            self.mode = Mode.CLOSING if self.mode is Mode.FREE else Mode.FOLLOWING
            self.was_cut_short |= is_out_of_room
            self._bans = {}
            return True
        return not is_out_of_room and self.mode is Mode.FREE and self._ban_a_recent_token()

    def _rescue(self) -> bool:
        """Give up a runaway value or the whitespace, to make room. Returns whether that worked."""
        rescuer = self._active_rescuer()
        if not rescuer or not (found := rescuer.rewrite(self._parse, self.room, self.settled)):
            return False
        self.rewrite, self.settled = found
        self._rescues += 1
        self._bans, self._last_ample, self._next_settling = {}, self.settled, 0
        self.was_cut_short |= self.rewrite.cut is not None
        self.rollback(len(self.tokens) - self.rewrite.length)
        self.remember(self.rewrite.plan)
        if self.rewrite.parse:
            self._parse, self._follower = self.rewrite.parse, None
            self._recognizer = self._parse.recognizer
            self._planner = Planner(self._recognizer, self._vocabulary)
            self._rescuer = Rescuer(self._options, self._planner, self._vocabulary)
        return True

    def _go_back_to_plan(self) -> bool:
        """Go back to the last place that has a plan. If there is none, nothing changes."""
        # Where a search has failed once, it would mostly fail again.
        scout, effort = self.fork(), Effort(0 if self._bans else budget.TRIES_PER_MASK)
        scout._follower = None
        while True:
            plan = scout._known_plan()
            if plan is None:
                share = Effort(min(effort.tries, budget.TRIES_PER_PLAN))
                effort.tries -= share.tries
                plan = scout._search(share)
                effort.tries += share.tries
            if plan is not None and scout._is_ended_by(plan):
                self.rollback(len(self.tokens) - len(scout.tokens))
                self.remember(plan)
                return True
            if len(scout.tokens) <= self.settled:
                return False
            scout._pop(1)

    def _ban_a_recent_token(self) -> bool:
        """Go back a few tokens and forbid the one written there. Each retreat goes further."""
        count = min(1 + self._retreats // 4, len(self.tokens) - self.settled)
        if self._retreats > _MOST_BLIND_RETREATS or not count:
            return False
        length = len(self.tokens) - count
        self._bans = {at: tokens for at, tokens in self._bans.items() if at <= length}
        self._bans[length] = (*self._bans.get(length, ()), self.tokens[length])
        self.rollback(count)
        return True

    def shortest_plan(self) -> list[int] | None:
        """The shortest way to end that the search finds, whatever the budget."""
        parse, effort = self._parse, Effort(budget.TRIES_PER_MASK)
        return _planning(self._planner.plan, parse.position, parse.text, None, effort)

    def _search(self, effort: Effort) -> list[int] | None:
        return self._planner.plan(
            self._parse.position, self._parse.text, self._room_to_plan, effort
        )

    def _is_ended_by(self, plan: list[int]) -> bool:
        scout = self.fork()
        return all(map(scout._push, plan)) and (scout.is_whole or scout._parse.has_stopped)

    def _known_plan(self) -> list[int] | None:
        return self._plan.tokens if self._plan and self._plan.length == len(self.tokens) else None

    def remember(self, plan: list[int] | None) -> list[int] | None:
        """Keep a plan for this place, which must fit the budget."""
        if plan is not None:
            self._plan = _Plan(len(self.tokens), plan)
        return plan

    def _spell(self, tokens: list[int]) -> bytes:
        return b"".join(self._vocabulary.token_bytes[token] for token in tokens)

    def _push(self, token: int) -> bool:
        if token in self._vocabulary.stop_ids:
            is_read = self._parse.stop(token)
        else:
            is_read = self._parse.push(self._vocabulary.token_bytes[token], token)
        if is_read:
            self.tokens.append(token)
        return is_read

    def _pop(self, count: int) -> list[int]:
        self._parse.pop(count)
        undone = self.tokens[len(self.tokens) - count :]
        del self.tokens[len(self.tokens) - count :]
        return undone
