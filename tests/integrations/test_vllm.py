"""The plugin under vLLM's manager of structured outputs, with random draws for a model."""

import importlib.metadata
import pkgutil
import time
from types import SimpleNamespace

import numpy as np
import pytest

from tests.integrations import documented, stand_ins
from tests.integrations.hosted_cases import (
    CASES,
    STOP,
    UNIQUE,
    allowed_in,
    judge_of,
    thinking_tokenizer,
)
from tests.support import SMOL
from tokenrail import ConfigError
from tokenrail.integrations import vllm as plugin
from tokenrail.integrations.vllm.tokenizer import _for_vllm

TOKENIZER = thinking_tokenizer()
END_THINK = len(TOKENIZER) - 1
# Models often have more logits than their tokenizer has tokens.
WIDTH = len(TOKENIZER) + 62
DRAFTS = 3


def of_vllm(name):
    return pkgutil.resolve_name(f"vllm.{name}")


def config_with(additional):
    model = SimpleNamespace(max_model_len=200, skip_tokenizer_init=False, is_diffusion=False)
    model.get_vocab_size, model.try_get_generation_config = lambda: WIDTH, dict
    outputs = SimpleNamespace(reasoning_parser="", reasoning_parser_plugin="")
    outputs.enable_in_reasoning = outputs.disable_any_whitespace = False
    return SimpleNamespace(
        additional_config=additional,
        model_config=model,
        structured_outputs_config=outputs,
        num_speculative_tokens=DRAFTS,
        num_spec_tokens_for_verification=DRAFTS,
        scheduler_config=SimpleNamespace(max_num_seqs=4),
        parallel_config=SimpleNamespace(distributed_executor_backend="uni"),
    )


@pytest.fixture(scope="module")
def make_manager():
    with stand_ins.engine("vllm"), pytest.MonkeyPatch.context() as patch:
        (entry,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="tokenrail")
        for _ in range(2):
            entry.load()()
        module = of_vllm("v1.structured_output")
        patch.setattr(module, "cached_tokenizer_from_config", lambda **_: TOKENIZER)
        yield lambda additional: module.StructuredOutputManager(config_with(additional))


@pytest.fixture(scope="module")
def manager(make_manager):
    return make_manager({"tokenrail": {}})


def request_for(budget, prompt=(5, 6), stops=(), **constraint):
    given = of_vllm("sampling_params:StructuredOutputsParams")(**constraint)
    params = of_vllm("sampling_params:SamplingParams")(
        max_tokens=budget, structured_outputs=given, stop_token_ids=[STOP, *stops]
    )
    return SimpleNamespace(
        request_id="r",
        prompt_token_ids=list(prompt),
        sampling_params=params,
        use_structured_output=True,
        structured_output_request=of_vllm("v1.structured_output.request:StructuredOutputRequest")(
            params=given
        ),
    )


def started(manager, request):
    manager.grammar_init(request)
    while request.structured_output_request.grammar is None:
        time.sleep(0.001)
    return request.structured_output_request.grammar


def written(manager, request, seed, with_drafts=False):
    """A token depends on the seed, its place and its mask. Drafts are often right."""
    grammar, tokens = started(manager, request), []
    budget = min(request.sampling_params.max_tokens, 200 - len(request.prompt_token_ids))

    def masks(draft):
        return manager.grammar_bitmask({"r": request}, ["r"], {"r": draft})

    def draw(words, place, salt=0):
        return int(np.random.default_rng([seed, place, salt]).choice(allowed_in(words)))

    while len(tokens) < budget and not grammar.is_terminated():
        draft, fresh = [], []
        while (
            with_drafts and len(draft) < min(DRAFTS, budget - len(tokens) - 1) and STOP not in draft
        ):
            place = len(tokens) + len(draft)
            draft.append(draw(masks(draft)[len(draft)], place, salt=int(place % 5 == 3)))
        assert grammar.validate_tokens(draft) == draft
        for words, guess in zip(masks(draft), [*draft, None], strict=False):
            fresh.append(draw(words, len(tokens) + len(fresh)))
            if fresh[-1] != guess or guess == STOP:
                break
        assert manager.accept_tokens(request, fresh)
        tokens += fresh
    return tokens


def text_of(tokens):
    return TOKENIZER.decode([token for token in tokens if token != STOP])


@pytest.mark.parametrize(
    ("kind", "constraint", "budget", "judge"),
    [
        *CASES,
        ("choice", ["yes", "no way"], 3, {"yes", "no way"}.__contains__),
        ("json_object", True, 12, judge_of({"type": "object"})),
    ],
)
def test_each_kind_closes_in_time_and_drafts_change_nothing(
    kind, constraint, budget, judge, manager
):
    for seed in range(3):
        tokens = written(manager, request_for(budget, **{kind: constraint}), seed)
        assert judge(text_of(tokens))
        assert written(manager, request_for(budget, **{kind: constraint}), seed, True) == tokens


def test_the_context_is_a_budget_too(manager):
    tokens = written(manager, request_for(100, prompt=[5] * 194, regex='"[a-z]*"'), 0)
    assert len(tokens) <= 6 and text_of(tokens).count('"') == 2


def test_an_images_placeholders_only_take_room(manager):
    # Some models' placeholders lie past the vocabulary.
    prompt, images = [5, *[WIDTH + 7] * 193], [object()]
    request = request_for(100, prompt=prompt, regex='"[a-z]*"')
    request.mm_features = images
    assert plugin._check_request(lambda _: request, SimpleNamespace(**vars(manager))) is request
    tokens = written(manager, request, 0)
    assert len(tokens) <= 6 and text_of(tokens).count('"') == 2
    assert request.prompt_token_ids == prompt and request.mm_features is images


@pytest.mark.parametrize("image", [{"type": "image_url", "image_url": {}}, {"image_pil": None}])
def test_a_custom_tokenizer_keeps_an_images_placeholder(image):
    tokenizer = _for_vllm("tokenrail:PretrainedTokenizer", SMOL, False, None, None)
    template = "{% for p in messages[0].content %}{{ p.text or '<file_sep>' }}{% endfor %}"
    ids = tokenizer.apply_chat_template(
        # As vLLM's renderer has parsed it, and as it came.
        conversation=[{"role": "user", "content": "<file_sep>\nIs <file_sep> in it?"}],
        messages=[{"role": "user", "content": ["Is <file_sep> in it?", image]}],
        chat_template=template,
    )
    assert tokenizer.decode(ids) == "Is <file_sep> in it?<file_sep>"
    assert ids.index(tokenizer.convert_tokens_to_ids("<file_sep>")) == len(ids) - 1


def test_a_requests_own_stop_token_waits_for_the_end(manager):
    (a,), (b,) = TOKENIZER.encode("a"), TOKENIZER.encode("b")
    grammar = started(manager, request := request_for(9, stops=[b], regex="[ab]{2}"))
    for allows_stop in (False, False, True):
        assert (
            b in allowed_in(manager.grammar_bitmask({"r": request}, ["r"], {})[0])
        ) == allows_stop
        assert not grammar.accept_tokens("r", [a, 7000])
        assert grammar.accept_tokens("r", [b if allows_stop else a])
    assert grammar.is_terminated()


@pytest.mark.parametrize("with_drafts", [False, True])
def test_reasoning_is_free_and_is_closed_while_the_answer_fits(with_drafts, manager, monkeypatch):
    parser = of_vllm("reasoning:ReasoningParserManager").get_reasoning_parser("deepseek_r1")
    monkeypatch.setattr(manager, "reasoner_cls", parser)
    tokens = written(manager, request_for(40, prompt=[END_THINK - 1], json=UNIQUE), 1, with_drafts)
    end = tokens.index(END_THINK)
    assert end > 10 and judge_of(UNIQUE)(text_of(tokens[end + 1 :]))
    tokens = written(manager, request_for(40, prompt=[END_THINK], json=UNIQUE), 1, with_drafts)
    assert judge_of(UNIQUE)(text_of(tokens))
    grammar = started(manager, request_for(40, prompt=[END_THINK - 1], choice=["yes"]))
    early = [900, END_THINK, *TOKENIZER.encode("yes"), STOP]
    assert grammar.validate_tokens([*early[:2], 900]) == early[:2]
    assert grammar.validate_tokens([900, STOP]) == [900] and grammar.validate_tokens(early) == early


def test_a_mask_that_fails_ends_only_its_request(manager, monkeypatch):
    started(manager, request := request_for(9, regex="a+"))
    with monkeypatch.context() as patch:
        patch.setattr("tokenrail.cursor.cursor.Cursor.fill", lambda *_: 1 / 0)
        assert list(allowed_in(manager.grammar_bitmask({"r": request}, ["r"], {})[0])) == [STOP]
    assert not manager.accept_tokens(request, [STOP])
    grammar, (a,) = started(manager, request := request_for(9, regex="a+")), TOKENIZER.encode("a")
    assert grammar.accept_tokens("r", [a])
    with monkeypatch.context() as patch:
        patch.setattr("tokenrail.cursor.cursor.Cursor.fill", lambda *_: 1 / 0)
        manager.grammar_bitmask({"r": request}, ["r"], {})
    grammar.rollback(1)
    assert manager.accept_tokens(request, [a, STOP])
    assert set(text_of(written(manager, request_for(9, regex="a+"), 0))) == {"a"}


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        ({"json": {"type": "strin"}}, "strin"),
        ({"regex": "(a"}, "regex"),
        ({"regex": "[0-9]{30}"}, "needs 30 tokens, and the budget is 16"),
        ({"json": {}, "whitespace_pattern": " ?"}, "whitespace_pattern"),
    ],
)
def test_the_front_end_refuses_a_bad_request(constraint, cause, manager):
    request, front = request_for(16, **constraint), SimpleNamespace(**vars(manager))
    with pytest.raises(of_vllm("exceptions:VLLMValidationError"), match=cause):
        plugin._check_request(lambda _: request, front)


def test_it_is_idle_until_it_is_switched_on(make_manager):
    manager, request = make_manager({"another": 1}), request_for(9, regex="a")
    request.sampling_params.structured_outputs._backend = "none of vLLM's own"
    with pytest.raises(ValueError, match="vLLM's own"):
        manager.grammar_init(request)
    with pytest.raises(ConfigError, match="Did you mean 'custom_tokenizer'"):
        make_manager({"tokenrail": {"custom_tokeniser": "x"}})


def test_a_vllm_that_differs_fails_at_the_start(make_manager, monkeypatch):
    monkeypatch.delattr(of_vllm("v1.structured_output:StructuredOutputManager"), "_get_reasoner")
    make_manager({})
    with pytest.raises(ConfigError, match="supports vLLM 0.32 to 0.36.*_get_reasoner"):
        make_manager({"tokenrail": {}})


@pytest.mark.parametrize("text", [documented.PLAIN, documented.CUSTOM_TOKENIZER, documented.GRPO])
def test_vllm_takes_the_documented_commands(text, make_manager, monkeypatch):
    serve = pytest.importorskip("vllm.entrypoints.cli.serve")
    # A build for GPUs finds no device here, and its parser needs one for a default.
    monkeypatch.setattr(of_vllm("platforms:current_platform"), "device_type", "cpu")
    parser = of_vllm("utils.argparse_utils:FlexibleArgumentParser")()
    serve.ServeSubcommand().subparser_init(parser.add_subparsers())
    arguments = parser.parse_args(documented.command_with(text)[1][1:])
    assert plugin._settings(arguments) is not None
    assert arguments.return_sampling_mask == (text == documented.GRPO)
