import collections
import gc
import json
import weakref

import numpy as np
import pytest
from scipy import stats

from tests.support import EXTRACTION, SMOL, tiny_model
from tokenrail import (
    LLM,
    Choice,
    ConfigError,
    JsonSchema,
    Regex,
    SpeculativeConfig,
    compile_constraint,
)
from tokenrail.cursor.compiler import compiler_for
from tokenrail.sampling.draws import DrawRow
from tokenrail.speculation.drafter import Question
from tokenrail.speculation.lookup import LookupDrafter
from tokenrail.types.sampling import SamplingParams

LOOKUP = {
    "method": "ngram",
    "num_speculative_tokens": 4,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 3,
}


def passes_and_outputs(llm, *arguments, **options):
    before = llm._engine.passes
    outputs = [
        output for result in llm.generate(*arguments, **options) for output in result.outputs
    ]
    return llm._engine.passes - before, outputs


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
@pytest.mark.parametrize("method", ["ngram", "draft"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_speculation_changes_no_output(model_type, method, temperature, tokenizer):
    model = tiny_model(model_type)
    draft = tiny_model(model_type)
    draft.lm_head.weight.data += 0.02 * tiny_model(model_type, seed=1).lm_head.weight.data
    speculative = LOOKUP if method == "ngram" else {"model": draft, "num_speculative_tokens": 3}
    constraints = [None, Regex("[01]{40}"), EXTRACTION[0]["schema"]]
    options = {
        "constraint": constraints,
        "temperature": temperature,
        "seed": 3,
        "max_tokens": 46,
        "frequency_penalty": 0.1,
    }
    runs = [
        passes_and_outputs(
            LLM(model, tokenizer=tokenizer, speculative=setting, max_batch_size=1 + temperature),
            ["0110"] * 3,
            **options,
        )
        for setting in (False, speculative)
    ]
    assert [output.token_ids for output in runs[0][1]] == [
        output.token_ids for output in runs[1][1]
    ]
    assert runs[1][0] < runs[0][0]


def test_sampling_keeps_its_distribution(tokenizer):
    model, counts = tiny_model(initializer_range=0.05), []
    for seed, setting in enumerate((False, LOOKUP)):
        llm = LLM(model, tokenizer=tokenizer, speculative=setting)
        outputs = llm.generate("0110", constraint=Regex("[01]{3}"), n=500, seed=seed)[0].outputs
        counts.append(collections.Counter(output.text for output in outputs))
    assert (
        stats.chi2_contingency([[count[text] for text in counts[0]] for count in counts]).pvalue
        > 1e-3
    )


def test_forced_tokens_take_no_pass_and_are_the_tokenizers_own(tiny, tokenizer):
    text = 'Forced, "whatever" the model thinks: naïve 🙂'
    passes, (output,) = passes_and_outputs(tiny, [[50]], constraint=Choice([text]))
    assert (passes, output.token_ids) == (0, [*tokenizer.encode(text), 2])
    constraint = Regex(r"The first is \d, and the second is \d\.")
    assert passes_and_outputs(tiny, [[50]] * 5, constraint=constraint)[0] == 2
    assert passes_and_outputs(tiny, [[50]] * 5, constraint=constraint, jump_forward=False)[0] > 10


def test_text_that_a_longer_token_could_cover_is_not_forced(tiny, tokenizer):
    constraint = JsonSchema(
        {"type": "array", "items": {"type": "string"}, "minItems": 1}, whitespace="spaced"
    )
    whole = tokenizer.encode('["')
    assert len(whole) == 1
    output = tiny.generate(
        [[50]], constraint=constraint, logprobs=0, logit_bias={whole[0]: 100}, max_tokens=4
    )[0].outputs[0]
    assert (output.token_ids[:1], output.logprobs[0].forced) == (whole, False)


@pytest.mark.parametrize(
    ("prompt", "constraint", "text"),
    [
        ("The capital of France is ", Choice(["Rome", "Paris"]), "Paris"),
        ("See http:", Regex("//www"), "//www"),
    ],
)
def test_the_prompts_last_token_is_healed(prompt, constraint, text, smol):
    request = smol._model.requests.of_prompt(prompt, constraint, SamplingParams())
    assert request.prompt == smol.tokenizer.encode(prompt)[:-1]
    result = smol.generate(prompt, constraint=constraint, temperature=0)[0]
    output = result.outputs[0]
    assert output.valid and output.text == text == smol.tokenizer.decode(output.token_ids[:-1])
    assert result.prompt_token_ids == smol.tokenizer.encode(prompt)
    pieces = smol.stream(prompt, constraint=constraint, temperature=0)
    assert [token for piece in pieces for token in piece.token_ids] == output.token_ids


def test_an_llm_frees_its_caches_and_its_drafter(tiny_folder):
    llm = LLM(tiny_folder, speculative={"model": tiny_folder, "num_speculative_tokens": 2})
    # Long enough that both caches must grow while drafts are under way.
    assert (
        llm.generate([[token] * 700 for token in range(50, 54)], constraint=Regex(r"\d{9}"))[3]
        .outputs[0]
        .valid
    )
    drafter = llm._engine._drafter
    llm._engine.wait_for_step()
    assert not drafter._slots
    references = [weakref.ref(drafter), weakref.ref(llm._engine.runner)]
    del llm, drafter
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_config_defaults():
    def ends(**given):
        config = SpeculativeConfig(model="[ngram]", num_speculative_tokens=2, **given)
        return config.method, config.prompt_lookup_min, config.prompt_lookup_max

    assert [ends(), ends(prompt_lookup_max=3), ends(prompt_lookup_min=2)] == [
        ("ngram", 5, 5),
        ("ngram", 3, 3),
        ("ngram", 2, 2),
    ]
    assert SpeculativeConfig.model_validate_json(f'{{"model": "{SMOL}"}}').method == "draft_model"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"method": "ngram"}, "num_speculative_tokens"),
        (LOOKUP | {"num_speculative_tokens": 0}, "num_speculative_tokens=0"),
        (LOOKUP | {"prompt_lookup_min": 4}, "prompt_lookup_min=4"),
        (LOOKUP | {"disable_by_batch_size": 1}, "disable_by_batch_size"),
        (LOOKUP | {"max_model_len": 10**6}, "max_model_len"),
        (LOOKUP | {"tensor_parallel_size": 1}, "tensor_parallel_size"),
        ({"num_speculative_tokens": 1}, "method"),
        ({"method": "eagle3"}, "EAGLE, which is not supported"),
        ({"method": "deepseek_mtp"}, "MTP"),
        ({"model": "someone/medusa-7b"}, "Medusa"),
        ({"model": {}}, "n_predict"),
        ({"model": {"n_predict": 2}, "num_speculative_tokens": 3}, "multiple"),
        ({"model": {"vocab_size": 99}, "num_speculative_tokens": 3}, "vocabulary"),
    ],
    ids=str,
)
def test_config_errors_name_the_field(given, message, tokenizer):
    if isinstance(given.get("model"), dict):
        given = given | {"model": tiny_model(**given["model"])}
    with pytest.raises(ConfigError, match=message):
        LLM(tiny_model(), tokenizer=tokenizer, speculative=given)


def test_lookup_guesses_where_a_copied_value_ends(tokenizer):
    """Each value's first token takes a draw. Its rest, its end and the next key share a pass."""
    record = {"name": "Ana Maria Ruiz", "city": "San Sebastian", "job": "night nurse", "paid": True}
    fields = {key: {"type": "boolean" if key == "paid" else "string"} for key in record}
    schema = {"type": "object", "properties": fields, "required": list(record)}
    text = "Ana Maria Ruiz lives in San Sebastian as a night nurse, and has paid."
    drafter = LookupDrafter(compiler_for(tokenizer).vocabulary, range(1, 5), 6, 1, 1000)
    matcher = compile_constraint(schema, tokenizer).matcher()
    tokens = tokenizer.encode(text)
    start, mask, guessed = len(tokens), np.zeros((1, len(tokenizer) // 32), np.int32), []
    for token in tokenizer.encode(json.dumps(record)):
        matcher.fill_bitmask(mask, 0)
        row = DrawRow(SamplingParams(), 0, tokens, len(tokens), start, mask[0], True, None)
        (guess,) = drafter.guess([Question("only", row, None)])
        if tokenizer.decode([token]) == '",':
            guessed.append(guess == token)
        elif tokenizer.decode(tokens[start:]).endswith(': "'):
            assert guess is None
        assert matcher.accept(token)
        tokens.append(token)
    assert guessed == [True] * 3
