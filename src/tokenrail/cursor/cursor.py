"""One output's place in its constraint: what is allowed, what is forced, and how it can end."""

import bisect
import copy
import enum
from typing import NamedTuple

import numpy as np

from tokenrail.bitmask import Mask, allow, allowed_among, allows, forbid
from tokenrail.cursor import budget, checks, state_masks
from tokenrail.cursor.budget import BudgetSieve, Fit, Planner, planning
from tokenrail.cursor.jump import NO_JUMP, Jump
from tokenrail.cursor.mask_source import Follower, MaskSource
from tokenrail.cursor.options import HEALING_SURCHARGE, UNLIMITED, CursorOptions
from tokenrail.cursor.parse import Parse
from tokenrail.cursor.rescue import Rescuer, Rewrite
from tokenrail.cursor.states import ENTRY_BYTES, ParserState, StateTable, Step
from tokenrail.grammar import limits
from tokenrail.grammar.core import completion
from tokenrail.grammar.core.completion import Effort
from tokenrail.grammar.core.lexemes import BLANKS
from tokenrail.grammar.core.words import Words
from tokenrail.grammar.masks.scanner import Scanner
from tokenrail.grammar.masks.scans import Branch

_MOST_BLIND_RETREATS = 64
# After each, the model may write up to the budget again.
_MOST_RESCUES = 4
# A stream looks for a plan again after one token for each this many bytes that the search read.
_PLANNED_BYTES_PER_TOKEN = 128
# A longer run of forced tokens is not kept as a step.
_LONGEST_STEP = 256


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

    # The number of tokens that it follows.
    length: int
    words: np.ndarray
    sieve: BudgetSieve | None
    # As it would be without the budget, if that took part.
    unbudgeted: np.ndarray | None


class Cursor:
    """Tracks one output through its constraint: fills masks, accepts tokens and finds forced ones.

    `accept` takes exactly the tokens that `fill` allows, unless another back end allows fewer.

    A host that cannot take tokens back starts it `CLOSING`. The engine starts it `FREE`, and calls
    `retreat` if the output meets its budget or a dead end.
    """

    def __init__(
        self,
        planner: Planner,
        scanner: Scanner,
        table: StateTable,
        source: MaskSource | None,
        options: CursorOptions,
        mode: Mode = Mode.FREE,
    ) -> None:
        self._recognizer = recognizer = planner.recognizer
        self._planner, self._scanner, self._options = planner, scanner, options
        self._vocabulary = scanner.vocabulary
        self._parse = Parse(recognizer, options.begun, table)
        self._follower = Follower(source) if source else None
        may_rescue = options.must_finish and (options.is_json or options.reply.has_json_calls)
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
        # The last mask that a sieve narrowed.
        self._mask: _Mask | None = None
        # The last number of tokens at which none had to.
        self._unsieved = -1
        # Whether its masks are those of its states, far from the budget.
        self._has_plain_masks = source is None
        # Whether its forced tokens are too, and other outputs are likely to meet them again.
        self._has_plain_steps = not (
            source
            or mode is not Mode.FREE
            or options.thinking_budget is not None
            or recognizer.token_names
            or recognizer.scope
        )

    @property
    def is_whole(self) -> bool:
        """Whether the output is valid as it stands. It is not once the stop token is taken."""
        return self._parse.is_whole

    @property
    def can_go_on(self) -> bool:
        return bool(self._parse.state.threads)

    @property
    def room(self) -> int:
        """How many more tokens fit. What they repeat of the prompt is not counted."""
        used, healed = len(self.tokens), self._options.healed_size
        if healed and (joint := bisect.bisect_left(ends := self._parse.lengths, healed)) < len(
            ends
        ):
            unhealed = self._vocabulary.fewest_tokens(bytes(self._parse.text[healed : ends[joint]]))
            used += len(unhealed or ()) - joint
        elif healed:
            used = HEALING_SURCHARGE
        return self._options.max_tokens - used

    @property
    def _room_to_plan(self) -> int:
        return self.room if self._options.must_finish else UNLIMITED

    def known_mask(self) -> Mask | None:
        """The mask of the next token, if the state's table has it. It takes no real work."""
        state = self._parse.state
        if not ((mask := state.mask) and self._has_plain_masks):
            return None
        if not state.is_proven and self._recognizer.needs_proof():
            return None
        if self.mode is Mode.FREE or ((reach := state.reach) is not None and reach < self.room):
            self._unsieved = len(self.tokens)
            return mask
        return mask if self._known_fit() else None

    def _known_fit(self) -> Fit | None:
        """What shows that the budget, though near, takes no token out of the mask."""
        fit = self._parse.state.fit
        is_usable = fit and fit.room < self.room and not self._retreats
        return fit if is_usable and not self._recognizer.needs_proof() else None

    def _find_fit(self, branches: list[Branch]) -> Fit | None:
        """The same, worked out if the state's table lacks it."""
        if (fit := self._known_fit()) or self._retreats or self._recognizer.needs_proof():
            return fit
        fit = planning(Fit.of, branches, self._scanner, self._planner, self.room - 1)
        if fit and self._parse.table.has_room_for(fit.size):
            self._parse.state.fit = fit
        return fit

    def fill(self, words: np.ndarray) -> None:
        """Overwrite the int32 array `words` with the mask of the next token."""
        if len(words) > self._vocabulary.words:
            words[self._vocabulary.words :] = 0
            words = words[: self._vocabulary.words]
        if mask := self.known_mask():
            words[:] = mask.words
            return
        self._fill_native(words)
        if self._follower:
            self._follower.narrow(words, len(self.tokens))
        if self._parse.state.is_final and self.is_whole:
            self._vocabulary.allow_stop(words)
        elif self._recognizer.token_names:
            for token in filter(self._parse.may_stop_with, self._vocabulary.stop_ids):
                allow(words, token)

    def _fill_native(self, words: np.ndarray) -> BudgetSieve | Fit | None:
        """Write the native parser's mask, without the stop tokens.

        Near the budget, returns what knows the ending that fits after each of its tokens.
        """
        if mask := self._sieved_mask():
            words[:] = mask.words
            return mask.sieve
        if self.mode is Mode.FOLLOWING:
            words.fill(0)
            for token in (self._known_plan() or ())[:1]:
                allow(words, token)
            return None
        has_budget = self.mode is Mode.CLOSING
        branches, is_sieved = state_masks.fill(words, self._scanner, self._parse, has_budget)
        for token in self._bans.get(len(self.tokens), ()) if self._bans else ():
            forbid(words, token)
        if self.rewrite and (ahead := self._rewrite_ahead()):
            self._keep_to(ahead, words)
        is_near = has_budget and self._reach(branches) >= self._room_to_plan
        if is_near and not is_sieved and (fit := self._find_fit(branches)):
            return fit
        unbudgeted = words.copy() if is_near else None
        sieve = planning(self._fit_to_budget, words, branches) if is_near else None
        if is_sieved or sieve:
            self._mask = _Mask(len(self.tokens), words.copy(), sieve, unbudgeted)
        else:
            self._unsieved = len(self.tokens)
        return sieve

    def _sieved_mask(self) -> _Mask | None:
        """The mask of the next token, if a sieve has narrowed it."""
        return self._mask if self._mask and self._mask.length == len(self.tokens) else None

    def unbudgeted_mask(self) -> np.ndarray | None:
        """The last `fill`'s mask before the budget narrowed it, or None if it did not."""
        return mask.unbudgeted if (mask := self._sieved_mask()) else None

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

    def _reach(self, branches: list[Branch]) -> int:
        """Bytes that are enough to end after any token of `branches`, which are the state's."""
        if self._retreats:
            # After a retreat the model would only walk into the same check again.
            return planning(budget.reach_of, branches, self._scanner, True)
        if (reach := self._parse.state.reach) is None:
            reach = planning(budget.reach_of, branches, self._scanner, False)
            self._parse.state.reach = reach
        return reach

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
        vocabulary, length = self._vocabulary, len(self.tokens)
        if not 0 <= token < vocabulary.size or token in self._bans.get(length, ()):
            return False
        goes_on, plan = token not in vocabulary.stop_ids, self._plan and self._known_plan()
        is_unsieved = length == self._unsieved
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
        self._parse.note_text_read()
        endings: BudgetSieve | Fit | None = self._known_fit()
        if not endings:
            endings = self._fill_native(words := np.empty(self._vocabulary.words, np.int32))
            if not allows(words, token):
                return False
        plan = self._known_plan()
        self._push(token)
        if plan and plan[0] == token:
            self.remember(plan[1:])
        elif endings:
            planning(self._adopt, endings.ending_after(token))
        return True

    def _is_plainly_alive(self) -> bool:
        """Whether every mask would have allowed the last token, so that none need be asked."""
        position = self._parse.state
        if self.mode is Mode.FREE:
            return position.is_final or not all(
                map(checks.may_be_dead_end, position.threads.values())
            )
        state, is_wary = self._parse.state, bool(self._retreats)
        if is_wary or (size := state.reserve) is None:
            size = planning(budget.reserve_without_dead_ends, position, is_wary)
            state.reserve = None if is_wary else size
        return self.mode is Mode.CLOSING and size <= self._room_to_plan

    def _adopt(self, ending: bytes | None) -> None:
        """Make `ending` the plan. If a validator reads it, it was proven only for a like token."""
        position, text = self._parse.state, self._parse.text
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
            return Jump(planning(self._tokens_through, options.reply.format.think_close.encode()))
        if options.jumper is None:
            return NO_JUMP
        forced, next_bytes = parse.forced_bytes(self._rewrite_ahead() if self.rewrite else b"")
        if not forced:
            return NO_JUMP
        previous = self._spell(self.tokens[-1:]) or options.previous
        # The shared cache must not keep the words of a source.
        jump = options.jumper.jump_once if self._recognizer.scope else options.jumper.jump
        return jump(previous, forced, next_bytes)

    @property
    def state(self) -> ParserState:
        return self._parse.state

    @property
    def table(self) -> StateTable:
        return self._parse.table

    @property
    def takes_steps(self) -> bool:
        """Whether its masks and forced tokens are from here on those of its states alone."""
        is_healing = self._options.healed_size > len(self._parse.text)
        return self._has_plain_steps and not (is_healing or self._recognizer.needs_proof())

    def skip_to(self, state: ParserState, tokens: list[int]) -> None:
        """Take the tokens of some steps, which are known to lead to `state`."""
        self._parse.skip_to(state, list(map(self._vocabulary.token_bytes.__getitem__, tokens)))
        self.tokens += tokens

    def learn_step(self, token: int) -> None:
        """Put the step of `token` into the table, unless it has been tried.

        If it finds one, it stays at the step's end. Otherwise it does not move.
        """
        parse, length = self._parse, len(self.tokens)
        reads = parse.table.closures.text_reads
        steps, key = parse.table.steps, parse.state.number + token
        if key in steps or token in self._vocabulary.stop_ids:
            return
        jump, step = Jump((token,)), None
        while jump.certain and len(self.tokens) - length < _LONGEST_STEP:
            if not all(map(self.accept, jump.certain)):
                return self.rollback(len(self.tokens) - length)
            jump = self.forced() if self.can_go_on else NO_JUMP
        tokens = tuple(self.tokens[length:])
        if not jump.certain and parse.table.closures.text_reads == reads:
            parts = tuple(map(self._vocabulary.token_bytes.__getitem__, tokens))
            step = Step(
                *(tokens, parts, parse.state),
                likely=jump.likely[0] if jump.likely else None,
                is_last=not self.can_go_on and bool(self.forced().certain),
                size=len(b"".join(parts).translate(None, BLANKS)),
                starts_blank=not parts[0].strip(),
            )
        else:
            self.rollback(len(tokens))
        if parse.table.has_room_for(ENTRY_BYTES * (2 + len(tokens) // 8)):
            steps[key] = step

    def _tokens_through(self, marker: bytes) -> tuple[int, ...]:
        """The fewest tokens after which the output ends with `marker`."""
        tail = bytes(self._parse.text[-len(marker) :])
        for ending in completion.completions(self._parse.state.threads):
            if (place := (tail + ending).find(marker)) >= 0:
                through = (tail + ending)[len(tail) : place + len(marker)]
                return tuple(self._vocabulary.fewest_tokens(through) or ())
        return ()

    def settle(self) -> int:
        """Mark as final the tokens that are cheaply known never to be taken back.

        Returns their number.
        """
        return planning(self._settle)

    def _settle(self) -> int:
        length, position = len(self.tokens), self._parse.state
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
        read = budget.reserve_at(self._parse.state, False)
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
        self._mask = self.rewrite = None
        self._unsieved, self._has_plain_masks, self._has_plain_steps = -1, False, False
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
        return self._planner.shortest_plan(self._parse.state, self._parse.text)

    def _search(self, effort: Effort) -> list[int] | None:
        return self._planner.plan(self._parse.state, self._parse.text, self._room_to_plan, effort)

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
        if self._unsieved > len(self.tokens):
            self._unsieved = -1
        if self._mask and self._mask.length > len(self.tokens):
            self._mask = None
        return undone
