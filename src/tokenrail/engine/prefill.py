"""Which tokens go into the next pass: the drafts of the samples under way, and then prefill."""

from tokenrail.engine.callers import Caller
from tokenrail.engine.request import Request
from tokenrail.engine.sample import Sample
from tokenrail.runner.base import Runner, Slot

# So many callers, those whose prompts have waited longest, take turns at the favoured share.
_FAVOURED_CALLERS = 4


def queue_drafts(runner: Runner, batch: list[Sample]) -> tuple[list[Sample], list[Sample], int]:
    """Queue the drafts of the samples whose prompts have been read.

    Return those samples, the others, and how many tokens of prefill the pass has room for.
    """
    decoding, prefilling, used = [], [], 0
    for sample in batch:
        slot, sequence = sample.slot, sample.sequence
        if not slot or (start := len(slot.tokens)) < len(sequence.request.prompt):
            prefilling.append(sample)
            continue
        decoding.append(sample)
        if sample.look_ups and start == sequence.unchanged < (length := len(sequence.tokens)):
            # After a look-up the slot has nothing to take back.
            runner.queue(slot, sequence.tokens[start:], [length - 1])
            sequence.unchanged = length
            used += length - start
        else:
            used += _queue_draft(runner, sample)
    return decoding, prefilling, max(runner.step_tokens - used, runner.step_tokens // 4, 1)


def queue_prefill(runner: Runner, samples: list[Sample], room: int, turn: int) -> list[Sample]:
    """Queue about `room` tokens of the prompts. Return the samples that reach their drafts.

    The shortest prompts go first. So that none waits for ever, one that has waited long is sure
    of half the room. `samples` are in the order of their starts, and `turn` counts the passes.
    """
    favoured, promised, finished = None, 0, []
    # If all fit with ease, even with nothing cached, their order does not matter.
    if sum(len(sample.sequence.tokens) for sample in samples) > room // 2:
        favoured = _favoured(samples, turn)
        promised = min(unread(runner, favoured), (room + 1) // 2)
        samples = sorted(samples, key=lambda each: unread(runner, each))
    for sample in samples:
        if sample is favoured:
            allowance, promised = max(room, promised), 0
        elif (allowance := room - promised) <= 0:
            continue
        slot, request = _slot_for(runner, sample), sample.sequence.request
        start, prompt = len(slot.tokens), request.prompt
        stop = request.images.cut_at(start + allowance) if request.images else start + allowance
        if stop < len(prompt) and runner.splits_prompts:
            runner.queue(slot, request.for_runner(prompt, start, stop), [])
            room -= stop - start
        else:
            room -= _queue_draft(runner, sample)
            finished.append(sample)
        if not sample.shuns_cache:
            runner.share_prefix(slot, min(len(slot.tokens), len(prompt)))
    return finished


def uncached(runner: Runner, request: Request) -> int:
    """How many of the prompt's tokens a new slot would have to read."""
    return len(request.prompt) - runner.cached_length(request.prompt_array)


def unread(runner: Runner, sample: Sample) -> int:
    """How many of its prompt's tokens the sample has yet to read."""
    request = sample.sequence.request
    left = len(request.prompt) - (len(sample.slot.tokens) if sample.slot else 0)
    return left if left <= 0 or sample.shuns_cache else min(left, uncached(runner, request))


def _favoured(samples: list[Sample], turn: int) -> Sample:
    oldest: dict[Caller, Sample] = {}
    for sample in samples:
        oldest.setdefault(sample.submission.item.caller, sample)
    candidates = list(oldest.values())[:_FAVOURED_CALLERS]
    return candidates[turn % len(candidates)]


def _slot_for(runner: Runner, sample: Sample) -> Slot:
    """The sample's slot, or a new one if others have read further into its prompt meanwhile."""
    request, old = sample.sequence.request, sample.slot
    cached = 0 if sample.shuns_cache else runner.cached_length(request.prompt_array)
    if old and len(old.tokens) >= cached:
        return old
    # What it has read itself did not come from the cache.
    sample.cached_tokens = cached - (len(old.tokens) - sample.cached_tokens if old else 0)
    shared_lengths = [request.shared_length]
    if request.turn:
        shared_lengths.append(request.turn.shared_length)
    if request.params.n > 1:
        shared_lengths.append(len(request.prompt))
    prompt = request.prompt
    if request.images:
        # Other questions about the same images may follow.
        shared_lengths.append(request.images.end + 1)
        prompt = request.prompt_array.tolist()
    sample.slot = runner.open(prompt, *shared_lengths)
    sample.slot.images = request.images
    if sample.shuns_cache:
        runner.rewind(sample.slot, 0)
    if old:
        runner.close(old)
    return sample.slot


def _queue_draft(runner: Runner, sample: Sample) -> int:
    """Queue all that the slot lacks up to the draft's last draw, and return how many tokens."""
    slot, draft, sequence = sample.slot, sample.draft, sample.sequence
    assert slot and draft
    length = len(sequence.tokens)
    wanted = [row.length - 1 for row in draft.rows]
    runner.rewind(slot, min(sequence.unchanged, length - 1))
    # Forced tokens after the last draw are needed by no one.
    fresh = sequence.request.for_runner(draft.tokens, len(slot.tokens), wanted[-1] + 1)
    runner.queue(slot, fresh, wanted)
    sequence.unchanged = length
    return len(fresh)
