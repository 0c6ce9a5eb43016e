"""The mask that a parser state gives before the budget: from its table, or else worked out."""

import weakref

import numpy as np

from tokenrail.bitmask import Mask
from tokenrail.cursor import budget, checks
from tokenrail.cursor.parse import Parse
from tokenrail.cursor.states import ENTRY_BYTES
from tokenrail.grammar.masks import walk
from tokenrail.grammar.masks.scanner import Scanner
from tokenrail.grammar.masks.scans import Branch

# The masks that are in use, by their digests, so that equal ones are one object.
_masks: "weakref.WeakValueDictionary[int, Mask]" = weakref.WeakValueDictionary()


def fill(
    words: np.ndarray, scanner: Scanner, parse: Parse, needs_branches: bool
) -> tuple[list[Branch], bool]:
    """Write the tokens that the parser and its run-time checks allow, without the stop tokens.

    Returns the mask's branches if it `needs_branches`, and whether a sieve looked for dead ends.
    """
    state, recognizer = parse.state, parse.recognizer
    known, branches, has_checks = state.scanned, state.branches, state.needs_checks
    needs_proof = recognizer.needs_proof() and not state.is_proven
    if known and (branches is not None or not (needs_branches or has_checks or needs_proof)):
        words[:] = known.words
    else:
        known = None
        words.fill(0)
        branches, has_checks = scanner.allow(words, state.threads)
        needs_proof = recognizer.needs_proof()
    branches = branches or []
    kept = branches if needs_branches else None
    if not (has_checks or needs_proof):
        if not known:
            _keep(words, kept, scanner, parse, is_proven=False)
        return branches, False
    unchecked, reads = None if known else words.copy(), parse.table.closures.text_reads
    is_sieved = budget.planning(checks.apply, words, branches, scanner, parse, needs_proof)
    if parse.table.closures.text_reads != reads:
        if unchecked is not None and (mask := _shared(unchecked, branches, parse)):
            # Another thread must not find the mask before it finds that.
            state.mask, state.needs_checks, state.branches = None, True, branches
            state.scanned = mask
    elif not state.needs_checks:
        _keep(words, kept, scanner, parse, is_proven=needs_proof)
    return branches, is_sieved


def _shared(words: np.ndarray, branches: list[Branch] | None, parse: Parse) -> Mask | None:
    """The shared mask with these words, if the table has room for it and the branches."""
    digest, data = walk.digest(words), words.tobytes()
    mask, size = _masks.get(digest), ENTRY_BYTES * (1 + len(branches or ()))
    if mask is None or mask.data != data:
        mask = _masks[digest] = Mask(data)
        size += len(data)
    return mask if parse.table.has_room_for(size) else None


def _keep(
    words: np.ndarray,
    branches: list[Branch] | None,
    scanner: Scanner,
    parse: Parse,
    is_proven: bool,
) -> None:
    """Keep a mask that no text can change."""
    state, recognizer = parse.state, parse.recognizer
    if not (mask := _shared(words, branches, parse)):
        return
    state.scanned, state.branches, state.is_proven = mask, branches, is_proven
    if recognizer.token_names:
        return
    if not state.is_final:
        state.mask = mask
    elif not recognizer.is_judged_at_end:
        scanner.vocabulary.allow_stop(with_stop := words.copy())
        state.mask = _shared(with_stop, None, parse)
