"""Compare runners and engines with a model's own forward pass over whole texts."""

import random
from unittest import mock

import pytest
import torch

from tokenrail import Regex
from tokenrail.runner.base import RunnerOptions
from tokenrail.runner.choice import runner_for
from tokenrail.types.backend import BackendType

# Most of it is forced, at places that differ from one sample to the next.
JUMPY = Regex(r"\d{1,4} and then the second one is (red|light blue), \d\d")


def runner_of(model, backend="pytorch", longest=2048):
    """It fails if a fault of ours, and not the model, has ruled out a faster runner."""
    with mock.patch("tokenrail.runner.choice.logger.error", side_effect=AssertionError):
        return runner_for(model, RunnerOptions(BackendType(backend), True, longest, 32))


def stock_logits(model, tokens):
    with torch.no_grad():
        ids = torch.tensor([tokens], device=model.device)
        return model(input_ids=ids, use_cache=False).logits[0, -len(tokens) :].float()


def assert_ragged_passes_agree(runner, model, passes=6, tolerance=2e-3):
    """Sequences share a prefix, add one token or several, and go back."""
    chance = random.Random(0)

    def some(count):
        return [chance.randrange(3, 200) for _ in range(count)]

    prefix = some(9)
    texts = [prefix + some(count) for count in (1, 4, 30)] + [some(1), some(6)]
    slots = [None] * len(texts)
    for _ in range(passes):
        expected = []
        for index, text in enumerate(texts):
            if is_new := slots[index] is None:
                slots[index] = runner.open(text, len(prefix) if index < 3 else 0)
            else:
                kept = max(len(text) - chance.choice([0, 0, 1, 3]), 1)
                runner.rewind(slots[index], kept)
                text[kept:] = some(chance.choice([1, 1, 2, 5]))
            slot = slots[index]
            wanted = list(range(len(slot.tokens), len(text)))[-chance.choice([1, 2]) :]
            runner.queue(slot, text[len(slot.tokens) :], wanted)
            if is_new:
                runner.share_prefix(slot, len(text))
            expected.append(stock_logits(model, text)[wanted])
        torch.testing.assert_close(
            runner.run().float(), torch.cat(expected), atol=tolerance, rtol=0
        )
    for slot in slots:
        runner.close(slot)


def assert_logprobs_agree(results, model, tolerance=2e-3):
    for result in results:
        output = result.outputs[0]
        ids = output.token_ids
        logits = stock_logits(model, result.prompt_token_ids + ids)[-len(ids) - 1 : -1]
        expected = logits.log_softmax(1)[range(len(ids)), ids].tolist()
        assert [entry.logprob for entry in output.logprobs] == pytest.approx(
            expected, abs=tolerance
        )


def ragged_prompts(count):
    return [list(range(50 + index, 53 + 3 * index)) for index in range(count)]
