"""The mask that a parser state gives before the budget: from its table, or else worked out."""

import numpy as np

from tokenrail.bitmask import Mask
from tokenrail.cursor import budget, checks
from tokenrail.cursor.parse import Parse
from tokenrail.cursor.states import ENTRY_BYTES, Scanned
from tokenrail.grammar.masks.scanner import Scanner
from tokenrail.grammar.masks.scans import Branch


def fill(words: np.ndarray, scanner: Scanner, parse: Parse) -> tuple[list[Branch], bool]:
    """Write the tokens that the parser and its run-time checks allow, without the stop tokens.

    Returns the mask's branches, and whether a sieve had to look for dead ends.
    """
    known, needs_proof = parse.state.scanned, parse.recognizer.needs_proof()
    if known:
        words[:] = known.mask.words
        branches, has_checks = known.branches, known.needs_checks
        needs_proof = needs_proof and not known.is_proven
    else:
        words.fill(0)
        branches, has_checks = scanner.allow(words, parse.position.threads)
        needs_proof = parse.recognizer.needs_proof()
    if not (has_checks or needs_proof):
        if not known:
            _keep(words, branches, scanner, parse, needs_checks=False, is_proven=False)
        return branches, False
    unchecked, reads = None if known else words.copy(), parse.table.closures.text_reads
    is_sieved = budget.planning(checks.apply, words, branches, scanner, parse, needs_proof)
    if parse.table.closures.text_reads == reads:
        _keep(words, branches, scanner, parse, needs_checks=False, is_proven=needs_proof)
    elif unchecked is not None:
        _keep(unchecked, branches, scanner, parse, needs_checks=True, is_proven=False)
    return branches, is_sieved


def _keep(
    words: np.ndarray,
    branches: list[Branch],
    scanner: Scanner,
    parse: Parse,
    needs_checks: bool,
    is_proven: bool,
) -> None:
    state, recognizer = parse.state, parse.recognizer
    mask, is_new = Mask.shared(words)
    if not parse.table.has_room_for(ENTRY_BYTES * len(branches) + is_new * words.nbytes):
        return
    state.scanned = Scanned(mask, branches, needs_checks, is_proven)
    if needs_checks or recognizer.token_names:
        return
    if not state.position.is_final:
        state.mask = mask
    elif not recognizer.is_judged_at_end and parse.table.has_room_for(words.nbytes):
        scanner.vocabulary.allow_stop(with_stop := words.copy())
        state.mask = Mask.shared(with_stop)[0]
