"""What a step asks of a GPU at the size of Llama 3 8B, counted on the meta device."""

from dataclasses import dataclass, field

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.data import llama3_8b_config
from tests.kernels.launches import Launch, recorded_launches
from tests.support import EXTRACTION, SMOL
from tokenrail import LLM, Regex
from tokenrail.cursor.cursor import Cursor
from tokenrail.runner.packed.graphs import Graphs

pytest.importorskip("triton")

TOKEN_BYTES = 32 * 2 * 8 * 128 * 2
# Each takes another path through the sampler.
DEMANDING = [
    {"temperature": 0},
    {"top_p": 0.9, "repetition_penalty": 1.2, "logprobs": 2},
    {"top_k": 20, "frequency_penalty": 0.5, "logit_bias": {5: 1.0}},
]


@dataclass
class Step:
    # Torch's operations, Triton's launches, "mask" and "download", in order.
    events: list = field(default_factory=list)
    allocated: int = 0
    # The bytes that go to the device after the forward pass, which is for the draw.
    uploaded: int = 0

    @property
    def launches(self):
        return sum(event != "mask" for event in self.events)


class Counter(TorchDispatchMode):
    """Whatever is fetched from the device comes out as `answer`, so that is each drawn token."""

    def __init__(self, step, answer):
        super().__init__()
        self._step, self._answer = step, answer

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = [each for each in tree_leaves([args, kwargs]) if isinstance(each, torch.Tensor)]
        is_move = func.overloadpacket.__name__ in ("to", "_to_copy", "cpu")
        if is_move and given[0].is_meta and torch.device("cpu") in (*args[1:], *kwargs.values()):
            self._step.events.append("download")
            return torch.full(given[0].shape, self._answer, dtype=given[0].dtype)
        result = func(*args, **kwargs)
        if "linear" in str(func):
            self._step.uploaded = 0
        elif getattr(result, "is_meta", False):
            self._step.uploaded += sum(each.nbytes for each in given if each.is_cpu)
        known = {each.untyped_storage()._cdata for each in given}
        made = [each for each in tree_leaves(result) if getattr(each, "is_meta", False)]
        fresh = [each for each in made if each.untyped_storage()._cdata not in known]
        self._step.allocated += sum(each.untyped_storage().nbytes() for each in fresh)
        if (fresh and "empty" not in str(func)) or (made and func._schema.is_mutable):
            self._step.events.append(func)
        return result


@pytest.fixture(scope="module")
def llm(tokenizer):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(llama3_8b_config(), dtype="bfloat16")
    llm = LLM(model, tokenizer=tokenizer, max_batch_size=32, speculative=False)
    runner = llm._engine.runner
    runner.capacity = runner.step_tokens = 100_000
    runner.reserve(runner.capacity)
    return llm


def decode_step(llm, monkeypatch, lengths, options, knows_masks=True, prefix=()):
    """The second step of one request for each prompt length."""
    steps, engine = [], llm._engine
    (letter,), run_step, fill = llm.tokenizer.encode("a"), engine._step, Cursor.fill

    def counted(batch):
        steps.append(Step())
        assert len(batch) == len(lengths)
        with recorded_launches(steps[-1].events), Counter(steps[-1], letter):
            run_step(batch)

    def noted_fill(*arguments):
        steps[-1].events.append("mask")
        return fill(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(engine, "_step", counted)
        patch.setattr(Cursor, "fill", noted_fill)
        if not knows_masks:
            patch.setattr(Cursor, "known_mask", lambda cursor: None)
            patch.setattr(Cursor, "takes_steps", False)
        prompts = [[*prefix] + [100 + row] * length for row, length in enumerate(lengths)]
        results = llm.generate(prompts, constraint=Regex("[a-z]+"), max_tokens=2, **options)
    assert [result.outputs[0].text for result in results] == ["aa"] * len(lengths)
    return steps[1]


@pytest.mark.parametrize("lengths", [[1000] * 32, [300] * 31 + [20_000]], ids=["even", "mixed"])
def test_a_step_allocates_little_beside_the_live_cache(llm, monkeypatch, lengths):
    """It counts every allocation, although each layer's are freed before the next."""
    step = decode_step(llm, monkeypatch, lengths, {})
    assert 0 < step.allocated < 0.05 * sum(lengths) * TOKEN_BYTES


@pytest.mark.parametrize("options", DEMANDING, ids=str)
def test_one_download_after_the_masks_and_no_launch_for_each_row(llm, monkeypatch, options):
    # A size's first pass differs by one copy from those that follow.
    steps = [decode_step(llm, monkeypatch, [9] * n, options, False) for n in (2, 2, 32, 32)]
    few, many = steps[1::2]
    assert few.launches == many.launches < 32 * 18
    names = [str(event) if not isinstance(event, tuple) else "kernel" for event in many.events]
    assert names.count("download") == 1 and names.count("mask") == 32
    last_product = max(index for index, name in enumerate(names) if "linear" in name)
    masks = [index for index, name in enumerate(names) if name == "mask"]
    assert last_product < masks[0] and masks[-1] < names.index("download")


def test_a_warm_step_uploads_next_to_nothing_of_its_masks(llm, monkeypatch):
    *_, warm = (decode_step(llm, monkeypatch, [9] * 32, {}) for _ in range(2))
    cold = decode_step(llm, monkeypatch, [9] * 32, {}, knows_masks=False)
    mask_bytes = 32 * len(llm.tokenizer) // 8
    assert "mask" not in warm.events
    assert cold.uploaded - warm.uploaded == mask_bytes and warm.uploaded < 0.01 * mask_bytes


def test_a_shared_prefix_takes_one_more_launch_in_each_layer(llm, monkeypatch):
    def shared_launches(prefix):
        events = decode_step(llm, monkeypatch, [9] * 16, {}, prefix=prefix).events
        return sum(each.constants.get("IS_SHARED", 0) for each in events if type(each) is Launch)

    assert [shared_launches([7] * length) for length in (20, 3000)] == [0, 32]


def extraction_passes(batch):
    """Of a real model: each sequence's length, new tokens and rows, and whether it is a prompt."""
    llm, passes = LLM(SMOL, max_batch_size=batch, speculative=False), []
    runner = llm._engine.runner
    forward, runner.step_tokens, begun = runner._forward, 4096, set()

    def recording(queued):
        sizes = [(start, len(slot.tokens) - start, len(wanted)) for slot, start, wanted in queued]
        passes.append((sizes, any(work.slot not in begun for work in queued)))
        begun.update(work.slot for work in queued)
        return forward(queued)

    runner._forward = recording
    conversations, schemas = ([each[key] for each in EXTRACTION] for key in ("messages", "schema"))
    llm.chat(conversations, constraint=schemas, temperature=0, max_tokens=160)
    return passes


def test_the_extraction_workload_replays_graphs(llm, monkeypatch):
    runner, shapes = llm._engine.runner, []
    run = Graphs.run

    def noted_run(graphs, shape, array, function):
        shapes.append(shape)
        return run(graphs, shape, array, lambda _: torch.empty(shape[1], 128_256, device="meta"))

    def replay(sizes):
        """The tokens of the graph that this pass replays, or 0."""
        slots, before = [runner.open([0]) for _ in sizes], runner.graphs.replays
        for slot, (start, _, _) in zip(slots, sizes, strict=True):
            runner.queue(slot, [0] * start, [])
        runner._queued.clear()
        for slot, (start, new, rows) in zip(slots, sizes, strict=True):
            runner.queue(slot, [0] * new, list(range(start, start + new))[-rows:])
        runner.run()
        runner.reset()
        return shapes[-1][0] if runner.graphs.replays > before else 0

    monkeypatch.setattr(Graphs, "run", noted_run)
    steps = [sizes for sizes, has_prompt in extraction_passes(32) if not has_prompt]
    for sizes in steps:
        replay(sizes)
    padded = [(replay(sizes), sum(new for _, new, _ in sizes)) for sizes in steps]
    runner.graphs.clear()
    assert len(steps) > 20 and sum(bool(size) for size, _ in padded) >= 0.9 * len(steps)
    assert all(size <= 1.5 * tokens for size, tokens in padded)
