"""Without a constraint, the engine is transformers' `generate`."""

import pytest
import torch
import transformers

from tests.support import GPT2, SMOL, save_checkpoint, tiny_model
from tokenrail import LLM

PROMPTS = [
    "The capital of France is",
    "Hi",
    "Once upon a time, in a land far away, " * 3,
    "The capital of Peru",
]


def assert_parity(llm, model, count=12):
    together = llm.generate(PROMPTS, temperature=0, max_tokens=count, logprobs=0)
    llm.reset_prefix_cache()
    for prompt, result in zip(PROMPTS, together, strict=True):
        ids = torch.tensor([result.prompt_token_ids], device=model.device)
        options = {
            "do_sample": False,
            "max_new_tokens": count,
            "output_logits": True,
            "return_dict_in_generate": True,
        }
        oracle = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        expected = oracle.sequences[0, ids.shape[1] :].tolist()
        assert result.outputs[0].token_ids == expected
        assert (
            llm.generate(prompt, temperature=0, max_tokens=count)[0].outputs[0].token_ids
            == expected
        )
        logprobs = torch.cat(oracle.logits).log_softmax(1)[range(len(expected)), expected].tolist()
        assert [entry.logprob for entry in result.outputs[0].logprobs] == pytest.approx(
            logprobs, abs=1e-3
        )


@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_real_models(name, smol, two_threads):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    assert_parity(smol if name == SMOL else LLM(model), model, 8)


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma2", "glm_moe_dsa"])
def test_a_shared_model(model_type, tokenizer):
    model = tiny_model(model_type)
    assert_parity(LLM(model, tokenizer=tokenizer), model)


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "qwen3"])
def test_the_fused_kernels(model_type, tmp_path, two_threads):
    model = tiny_model(model_type, vocab_size=49153 if model_type == "qwen2" else 49152)
    llm = LLM(save_checkpoint(model, tmp_path), backend="cpu")
    assert type(llm._engine.runner).__name__ == "FusedRunner"
    llm._engine.runner.step_tokens = 16
    assert_parity(llm, model)


def test_penalties_follow_transformers(tokenizer):
    model = tiny_model()
    ids = torch.tensor([tokenizer.encode(PROMPTS[2])])
    options = {"repetition_penalty": 1.4}
    expected = model.generate(
        ids, do_sample=False, max_new_tokens=20, sequence_bias=[[[int(ids[0, 1])], 9.0]], **options
    )
    output = LLM(model, tokenizer=tokenizer).generate(
        ids, temperature=0, max_tokens=20, logit_bias={int(ids[0, 1]): 9}, **options
    )
    assert output[0].outputs[0].token_ids == expected[0, ids.shape[1] :].tolist()


def test_a_shared_model_is_left_as_it_was_and_its_updates_are_seen(tokenizer):
    model = tiny_model(attention_dropout=0.5).train()
    llm = LLM(model, tokenizer=tokenizer)
    for _ in range(2):
        model(torch.tensor([[5, 6, 7]]), labels=torch.tensor([[5, 6, 7]])).loss.backward()
        gradients = [parameter.grad.clone() for parameter in model.parameters()]
        llm.generate(PROMPTS, max_tokens=2)
        assert all(module.training for module in model.modules())
        assert all(
            p.grad.equal(gradient)
            for p, gradient in zip(model.parameters(), gradients, strict=True)
        )
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert_parity(llm, model.eval())
