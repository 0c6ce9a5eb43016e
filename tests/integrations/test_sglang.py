"""The back end under the calls that SGLang's scheduler makes, with random logits for a model."""

import argparse
import ast
import importlib
import importlib.metadata
import json
import pathlib
from types import SimpleNamespace

import pytest
import torch

from tests.integrations import documented, stand_ins
from tests.integrations.hosted_cases import (
    CALL,
    CASES,
    STOP,
    TAG,
    UNIQUE,
    allowed_in,
    judge_of,
    thinking_tokenizer,
)

TOKENIZER = thinking_tokenizer()
WIDTH = len(TOKENIZER) + 62
MANAGER = "sglang.srt.constrained.grammar_manager.GrammarManager"
CLAMP = "sglang.srt.managers.scheduler.Scheduler.init_req_max_new_tokens"
SERVING = ["reasoning_parser", "enable_strict_thinking", "constrained_json_whitespace_pattern"]
SERVING.append("constrained_json_disable_any_whitespace")
FLAGS = dict.fromkeys([*SERVING, "speculative_algorithm"])


def of_sglang(name):
    return importlib.import_module(f"sglang.srt.{name}")


@pytest.fixture(scope="module")
def make_backend():
    with stand_ins.engine("sglang"), pytest.MonkeyPatch.context() as patch:
        (entry,) = importlib.metadata.entry_points(group="sglang.srt.plugins", name="tokenrail")
        for _ in range(2):
            entry.load()()
        assert of_sglang("server_args").GRAMMAR_BACKEND_CHOICES.count("tokenrail") == 1
        create = of_sglang("constrained.base_grammar_backend").GRAMMAR_BACKEND_REGISTRY["tokenrail"]

        def make(**flags):
            for name in ("get_serving", "get_spec"):
                patch.setattr(
                    of_sglang("runtime_context"), name, lambda: SimpleNamespace(**FLAGS | flags)
                )
            return create(None, TOKENIZER, WIDTH, {STOP})

        yield make


@pytest.fixture(scope="module")
def backend(make_backend):
    return make_backend(speculative_algorithm="NGRAM")


def admitted(backend, kind, constraint, budget, reasons=False, mode="null", prompt=(5, 6)):
    """A request, as it leaves the grammar manager after a hit in its cache."""
    key = ("ebnf" if kind == "grammar" else kind, constraint)
    request = SimpleNamespace(output_ids=[], errors=[], origin_input_ids=list(prompt))
    request.sampling_params = SimpleNamespace(max_new_tokens=budget, stop_token_ids=None)
    request.set_finish_with_abort = request.errors.append
    scheduler = SimpleNamespace(max_req_len=200, max_new_tokens_limit=None)
    scheduler.disaggregation_mode = SimpleNamespace(value=mode)
    hooks = of_sglang("plugins.hook_registry").HookRegistry._hooks
    ((_, before, _),) = hooks[CLAMP]
    assert before(scheduler, request) is None
    request.sampling_params.max_new_tokens = (
        1 if mode == "prefill" else min(budget, scheduler.max_req_len - len(prompt))
    )
    request.grammar = backend._init_value_dispatch(key, reasons).copy()
    ((_, after, _),) = hooks[f"{MANAGER}.process_req_with_grammar"]
    assert after(False, SimpleNamespace(scheduler=scheduler), request) is None
    return request


def allowed_next(request):
    mask = request.grammar.allocate_vocab_mask(WIDTH, 1, "cpu")
    request.grammar.fill_vocab_mask(mask, 0)
    return set(allowed_in(mask[0]).tolist())


def written(request, seed):
    grammar, generator = request.grammar, torch.Generator().manual_seed(seed)

    def draw():
        mask = grammar.allocate_vocab_mask(vocab_size=WIDTH, batch_size=2, device="cpu")
        grammar.fill_vocab_mask(mask, 1)
        logits = torch.rand(2, WIDTH, generator=generator)
        grammar.apply_vocab_mask(logits=logits, vocab_mask=grammar.move_vocab_mask(mask, "cpu"))
        assert logits[0].isfinite().all()
        return int(logits[1].argmax())

    while len(request.output_ids) < request.sampling_params.max_new_tokens:
        # A branch of a draft's tree, which is not taken.
        grammar.accept_token(draw())
        grammar.rollback(1)
        grammar.accept_token(token := draw())
        if grammar.is_terminated():
            break
        request.output_ids.append(token)
    return TOKENIZER.decode(request.output_ids)


@pytest.mark.parametrize(("kind", "constraint", "budget", "judge"), CASES)
def test_each_kind_closes_in_time(kind, constraint, budget, judge, backend):
    assert all(
        judge(written(admitted(backend, kind, constraint, budget), seed)) for seed in range(3)
    )


def test_sglangs_own_spellings(backend):
    json.loads(written(admitted(backend, "json", "$$ANY$$", 9), 0))
    tag = json.dumps(TAG | {"structures": [CALL | {"schema": None}]})
    assert "</call>" in written(admitted(backend, "structural_tag", tag, 20), 0)


def test_what_is_bad_harms_one_request(backend):
    for key in [("json", '{"type": "strin"}'), ("regex", "(a"), ("structural_tag", "{")]:
        assert backend._init_value_dispatch(key, False).error_message
    assert "needs 30 tokens" in admitted(backend, "regex", "[0-9]{30}", 9).errors[0]
    grammar, (a,) = admitted(backend, "regex", "a+", 9).grammar, TOKENIZER.encode("a")
    assert not grammar.try_accept_tokens([a, 900])
    with pytest.raises(ValueError, match="does not allow"):
        grammar.accept_token(STOP)


def test_a_token_filter(backend):
    mask = backend.allocate_vocab_mask(64, 1, "cpu")
    backend.set_token_filter(mask, [3, 31, 40], 0)
    backend.set_token_filter(mask, [3], 0, is_allowed=False, reset_vocab_mask=False)
    assert list(allowed_in(mask[0])) == [31, 40]


def test_the_answer_gets_what_the_reasoning_leaves(make_backend):
    pytest.importorskip("sglang.srt.constrained.reasoner_grammar_backend")
    manager = of_sglang("constrained.grammar_manager").GrammarManager
    hooks = of_sglang("plugins.hook_registry").HookRegistry._hooks
    assert all(hasattr(manager, name.removeprefix(f"{MANAGER}.")) for name in {*hooks} - {CLAMP})
    groups = of_sglang("server_args").ServerArgs._NS_BY_FIELD
    assert [groups[name] for name in FLAGS] == ["serving"] * len(SERVING) + ["spec"]
    backend = make_backend(reasoning_parser="deepseek-r1")
    request = admitted(backend, "json", json.dumps(UNIQUE), 30, reasons=True)
    for token in [900] * 12 + [len(TOKENIZER) - 1]:
        request.grammar.accept_token(token)
        request.output_ids.append(token)
    assert judge_of(UNIQUE)(written(request, 0).partition("</think>")[2])


@pytest.mark.parametrize(("budget", "prompt"), [(4, [5]), (100, [5] * 196)])
def test_a_prefill_server_keeps_the_decode_servers_budget(budget, prompt, backend):
    for mode in ("prefill", "decode"):
        request = admitted(backend, "regex", "1[0-9]{9}|23", budget, mode=mode, prompt=prompt)
        assert not request.errors and allowed_next(request) == set(TOKENIZER.encode("2"))
        request = admitted(backend, "regex", "[0-9]{9}", budget, mode=mode, prompt=prompt)
        assert "needs 9 tokens, and the budget is 4" in request.errors[0]


@pytest.mark.parametrize("mode", ["null", "prefill"])
def test_an_images_placeholders_only_take_room(mode, backend):
    # SGLang pads an image with its hash, which is no token.
    prompt = [5, *[1_000_000 + WIDTH] * 195]
    request = admitted(backend, "regex", "1[0-9]{9}|23", 100, mode=mode, prompt=prompt)
    assert allowed_next(request) == set(TOKENIZER.encode("2"))
    assert request.origin_input_ids == prompt


@pytest.mark.parametrize("thoughts", [0, 20, 37])
def test_the_budget_counts_reasoning_that_was_optional(thoughts, backend):
    # Only the part of SGLang's wrapper that the back end reads.
    wrapper = SimpleNamespace(tokens_in_think=-1, copy=lambda: wrapper)
    wrapper.grammar = backend.dispatch_regex("1[0-9]{36}|234")
    wrapping = SimpleNamespace(_init_value_dispatch=lambda *_: wrapper)
    request = admitted(wrapping, "regex", "", 40)
    request.grammar = wrapper.grammar
    assert allowed_next(request) == set(TOKENIZER.encode("12"))
    request.output_ids += [900] * thoughts
    wrapper.tokens_in_think += thoughts
    assert allowed_next(request) == set(TOKENIZER.encode("2" if thoughts else "12"))


def test_optional_reasoning_under_sglangs_own_wrapper(make_backend):
    pytest.importorskip("sglang.srt.constrained.reasoner_grammar_backend")
    backend, (start, end) = make_backend(reasoning_parser="deepseek-r1"), range(len(TOKENIZER))[-2:]
    # Mistral's parser sets it.
    backend.think_start_id = start
    request = admitted(backend, "regex", "1[0-9]{38}|234", 40, reasons=True)
    assert allowed_next(request) == {start, *TOKENIZER.encode("12")}
    for token in [start, *[900] * 20, end]:
        request.output_ids.append(token)
        request.grammar.accept_token(token)
    assert written(request, 0).endswith("</think>234")


def test_the_scheduler_has_what_the_hooks_use(make_backend):
    modes = pytest.importorskip("sglang.srt.disaggregation.mode")
    assert modes.DisaggregationMode.PREFILL.value == "prefill"
    # Importing the scheduler needs a GPU's libraries.
    source = (pathlib.Path(modes.__file__).parents[1] / "managers" / "scheduler.py").read_text()
    (clamp,) = (
        ast.unparse(node)
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.FunctionDef) and CLAMP.endswith(f".{node.name}")
    )
    used = ("(self, req)", "self.disaggregation_mode", "self.max_req_len", "req.origin_input_ids")
    assert all(text in clamp for text in (*used, "self.max_new_tokens_limit"))


def test_sglang_takes_the_documented_command(make_backend):
    pytest.importorskip("sglang.srt.constrained.grammar_manager")
    of_sglang("server_args").ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    _, (program, action, *arguments) = documented.command_with("--grammar-backend")
    assert (program, action) == ("sglang", "serve")
    assert parser.parse_args(arguments).grammar_backend == "tokenrail"
