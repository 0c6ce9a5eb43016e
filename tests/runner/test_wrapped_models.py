"""Models as trainers hand them over: with adapters, with wrappers, and changed between calls."""

import copy
import functools
import gc
import types
import weakref

import accelerate
import peft
import pytest
import torch
import transformers

from tests.runner.oracle import (
    assert_logprobs_agree,
    assert_ragged_passes_agree,
    ragged_prompts,
    runner_of,
)
from tests.support import tiny_model
from tokenrail import LLM, ConfigError

OPTIONS = {"temperature": 0, "max_tokens": 4, "logprobs": 0}


def with_lora(model):
    config = peft.LoraConfig(
        target_modules="all-linear",
        init_lora_weights=False,
        task_type="CAUSAL_LM",
        lora_dropout=0.5,
    )
    return peft.get_peft_model(model, config).eval()


def kind_of(llm):
    return type(llm._engine.runner).__name__


@pytest.mark.parametrize("model_type", ["llama", "deepseek_v3", "qwen3_5_text"])
def test_lora(model_type):
    # No layer has experts, which PEFT adapts in another way.
    dense = {"first_k_dense_replace": 2} if model_type == "deepseek_v3" else {}
    model = with_lora(tiny_model(model_type, vocab_size=256, **dense))
    runner = runner_of(model)
    assert type(runner).__name__ != "PaddedRunner"
    assert_ragged_passes_agree(runner, model)


def test_prompt_tuning():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(tiny_model(vocab_size=256), config).eval()
    assert_ragged_passes_agree(runner_of(model), model, passes=2)


def test_an_adapters_folder_needs_no_tokenizer_of_its_own(tiny_folder, tmp_path):
    model = with_lora(transformers.AutoModelForCausalLM.from_pretrained(tiny_folder))
    model.save_pretrained(tmp_path)
    assert_logprobs_agree(LLM(tmp_path).generate(ragged_prompts(3), **OPTIONS), model)


def test_an_adapters_folder_without_peft(tiny_folder, tmp_path, monkeypatch):
    model = with_lora(transformers.AutoModelForCausalLM.from_pretrained(tiny_folder))
    model.save_pretrained(tmp_path)
    monkeypatch.setattr("transformers.utils.is_peft_available", lambda: False)
    with pytest.raises(ConfigError, match="pip install peft"):
        LLM(tmp_path, tokenizer=tiny_folder, backend="pytorch")


def test_accelerates_mixed_precision(tokenizer):
    model = tiny_model(initializer_range=0.05)
    try:
        model = accelerate.Accelerator(mixed_precision="bf16", cpu=True).prepare(model)
    finally:
        accelerate.state.AcceleratorState._reset_state(True)
    llm = LLM(model, tokenizer=tokenizer)
    assert kind_of(llm) == "PackedRunner"
    assert llm._engine.runner._cache.layers[0][0].dtype is torch.bfloat16
    assert_logprobs_agree(llm.generate(ragged_prompts(3), **OPTIONS), model, tolerance=0.05)


def test_a_wrapped_forward_that_calls_the_models_own(tokenizer):
    model = tiny_model()
    stock = model.forward

    def forward(self, *arguments, **options):
        output = stock(*arguments, **options)
        output.logits = output.logits * self.config.num_hidden_layers
        return output

    model.forward = types.MethodType(functools.wraps(stock.__func__)(forward), model)
    llm = LLM(model, tokenizer=tokenizer)
    assert kind_of(llm) == "PackedRunner"
    assert_logprobs_agree(llm.generate(ragged_prompts(3), **OPTIONS), model)


def test_gradient_checkpointing_does_not_cost_a_new_runner():
    model = tiny_model(vocab_size=256)
    runner = runner_of(model)
    model.gradient_checkpointing_enable()
    assert runner.successor() is None


def test_accelerates_hooks():
    model = tiny_model(vocab_size=256)
    accelerate.hooks.attach_align_device_hook(model, execution_device=torch.device("cpu"))
    runner = runner_of(model)
    assert type(runner).__name__ == "PackedRunner"
    assert_ragged_passes_agree(runner, model, passes=2)


@pytest.mark.parametrize("wrap", [torch.compile, torch.nn.DataParallel])
def test_a_wrapper_is_looked_through(wrap, tokenizer):
    model = tiny_model()
    llm = LLM(wrap(model), tokenizer=tokenizer)
    assert kind_of(llm) == "PackedRunner"
    assert_logprobs_agree(llm.generate(ragged_prompts(2), **OPTIONS), model)


class Int8Linear(torch.nn.Module):
    """Like the layers of quantising libraries, it has no weight that could be multiplied."""

    def __init__(self, linear):
        super().__init__()
        self.register_buffer("scales", linear.weight.detach().abs().amax(1, keepdim=True) / 127)
        self.register_buffer("codes", (linear.weight.detach() / self.scales).round().char())

    def forward(self, hidden):
        return hidden @ (self.codes * self.scales).T


@pytest.mark.parametrize("model_type", ["qwen3", "deepseek_v3"])
def test_quantised_layers(model_type):
    model = tiny_model(model_type, vocab_size=256)
    for name, module in list(model.model.named_modules()):
        if isinstance(module, torch.nn.Linear):
            model.model.set_submodule(name, Int8Linear(module))
    runner = runner_of(model)
    assert type(runner).__name__ == "PackedRunner"
    assert_ragged_passes_agree(runner, model, passes=2)


def test_a_quantisation_that_depends_on_the_batch():
    def coarse(_, inputs):
        step = inputs[0].abs().max() / 6
        return (inputs[0] / step).round() * step

    model = tiny_model(vocab_size=256)
    model.is_quantized = True
    model.model.layers[0].mlp.register_forward_pre_hook(coarse)
    assert type(runner_of(model)).__name__ == "PackedRunner"


def replace_a_layer(model):
    model.model.layers[1] = copy.deepcopy(tiny_model(seed=1).model.layers[1])


def replace_the_head(model):
    model.lm_head = torch.nn.Linear(64, 49152)


def add_an_adapter(model):
    with_lora(model)


def change_a_setting(model):
    model.model.layers[0].self_attn.scaling = 1.0


def replace_a_forward(model):
    attention = model.model.layers[0].self_attn
    stock = attention.forward
    attention.forward = lambda **inputs: (2 * stock(**inputs)[0], None)


@pytest.mark.parametrize(
    "change",
    [replace_a_layer, replace_the_head, add_an_adapter, change_a_setting, replace_a_forward],
)
def test_a_change_to_a_shared_model_is_seen(change, tokenizer):
    model = tiny_model()
    llm = LLM(model, tokenizer=tokenizer)
    runner = llm._engine.runner
    llm.generate(ragged_prompts(3), **OPTIONS)
    assert llm._engine.runner is runner
    change(model)
    assert_logprobs_agree(llm.generate(ragged_prompts(3), **OPTIONS), model)


def test_an_adapter_that_is_switched_off_is_seen(tokenizer):
    model = with_lora(tiny_model())
    llm = LLM(model, tokenizer=tokenizer)
    with model.disable_adapter():
        assert_logprobs_agree(llm.generate(ragged_prompts(2), **OPTIONS), model)
    assert_logprobs_agree(llm.generate(ragged_prompts(2), **OPTIONS), model)


@pytest.mark.parametrize("model_type", ["glm_moe_dsa", "qwen3_5_text"])
def test_a_runner_frees_the_weights_without_the_collector(model_type):
    model = tiny_model(model_type, vocab_size=256)
    gc.disable()
    try:
        runner = runner_of(model)
        view = [weakref.ref(module) for module in runner._model.view.modules()]
        del runner
        assert not any(module() for module in view)
    finally:
        gc.enable()
