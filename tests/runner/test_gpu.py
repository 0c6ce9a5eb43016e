"""The whole GPU step, on a GPU or in Triton's interpreter."""

import copy
import gc
import importlib
import logging
import warnings

import numpy as np
import pytest
import torch
import transformers

from tests.runner.oracle import (
    JUMPY,
    assert_logprobs_agree,
    assert_ragged_passes_agree,
    ragged_prompts,
    runner_of,
)
from tests.support import (
    ARCHITECTURES,
    BYTES,
    IS_INTERPRETED,
    KERNEL_DEVICE,
    PADDED,
    RECURRENT,
    needs_gpu,
    run_in_the_interpreter,
    runs_kernels,
    tiny_model,
)
from tokenrail import LLM, Regex
from tokenrail.kernels.backends import kernels_for
from tokenrail.runner.base import RunnerOptions
from tokenrail.runner.choice import runner_for
from tokenrail.runner.packed.graphs import Graphs
from tokenrail.types.backend import BackendType

checks = pytest.importorskip("tokenrail.kernels.cuda.checks")

# The interpreter takes a second for a pass.
FAMILIES = ["gpt_oss", "glm_moe_dsa", "qwen3_5_text"] if IS_INTERPRETED else ARCHITECTURES
DIGITS = Regex(r"\d{1,2}, and \d\d")


def small(model_type="llama", **overrides):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    sizes = {"vocab_size": 257, "eos_token_id": 256}
    return tiny_model(model_type, **sizes | overrides).to(KERNEL_DEVICE)


def greedy_tokens(llm):
    options = {"temperature": 0, "max_tokens": 12}
    results = llm.generate(ragged_prompts(3), constraint=DIGITS, **options)
    results += llm.generate([[7, 8, 9]], **options | {"max_tokens": 3, "repetition_penalty": 2})
    return [result.outputs[0].token_ids for result in results]


@pytest.fixture(autouse=True)
def few_programs(monkeypatch):
    """The interpreter's time goes by programs. tests/kernels covers the real sizes of blocks."""

    def large_blocks(tile, *_):
        return {"TOKENS": tile, "HEADS": 4, "KEYS": 128}

    if IS_INTERPRETED:
        monkeypatch.setattr("tokenrail.kernels.cuda.attention.shape_of_work", large_blocks)
        monkeypatch.setattr("tokenrail.kernels.cuda.tiles._SHARES", 2)


@pytest.fixture(scope="module")
def cpu_tokens():
    return greedy_tokens(LLM(small(num_hidden_layers=1).cpu(), tokenizer=BYTES, backend="cpu"))


@pytest.fixture
def complaints(caplog):
    with caplog.at_level(logging.WARNING, "tokenrail"):
        yield lambda: [
            each.getMessage()
            for each in caplog.records
            # That module says that the CPU's kernels are being compiled.
            if each.name == "tokenrail" and each.module != "jit"
        ]


@runs_kernels
def test_the_step_gives_the_cpus_greedy_tokens(cpu_tokens, complaints):
    llm = LLM(small(num_hidden_layers=1), tokenizer=BYTES, backend="cuda")
    graphs = llm._engine.runner.graphs
    before = graphs.replays
    assert greedy_tokens(llm) == cpu_tokens
    assert graphs.replays > before and not complaints()


@runs_kernels
@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_ragged_batch_with_jumps_and_rollbacks(model_type, complaints):
    model = small(model_type)
    runner = runner_of(model, "cuda")
    kind = "HybridGpu" if model_type in RECURRENT else "Padded" if model_type in PADDED else "Gpu"
    assert type(runner).__name__ == f"{kind}Runner"
    assert_ragged_passes_agree(runner, model, passes=2 if IS_INTERPRETED else 12)
    # In float32 torch loops over the experts on the host, which no graph can do.
    assert not [each for each in complaints() if "_grouped_mm" not in each]


@runs_kernels
def test_an_owned_model_has_its_projections_joined(complaints):
    model = small(num_hidden_layers=1)
    stock = copy.deepcopy(model)
    runner = runner_for(model, RunnerOptions(BackendType.CUDA, False, 64, 8))
    attention = model.model.layers[0].self_attn
    assert attention.v_proj.weight.storage_offset() == (4 + 2) * 32 * 64
    assert_ragged_passes_agree(runner, stock, passes=2)
    assert not complaints()


@pytest.fixture
def unchecked():
    """Kernels are checked once in a process."""

    def forget():
        kernels_for.cache_clear()
        for name in vars(checks):
            if name.endswith("_works"):
                getattr(checks, name).cache_clear()

    forget()
    yield
    forget()


class Sabotaged:
    """A kernel that writes zeros over its result, or that cannot be built."""

    def __init__(self, kernel, result):
        self._kernel, self._result = kernel, result

    def __getattr__(self, name):
        return getattr(self._kernel, name)

    def __getitem__(self, grid):
        def run(*arguments, **constants):
            if self._result is None:
                raise RuntimeError("ptxas has failed")
            self._kernel[grid](*arguments, **constants)
            arguments[self._kernel.arg_names.index(self._result)].zero_()

        return run


@runs_kernels
@pytest.mark.parametrize(
    "faults",
    [
        {
            "sampling": ("sampler.draw_kernel", "out"),
            "attention": ("attention.attention_kernel", "out"),
        },
        {
            "norm": ("layers.norm_kernel", "out"),
            "rotary": ("layers.rotary_kernel", "key_out"),
            "activation": ("layers.gate_kernel", None),
        },
    ],
    ids="-".join,
)
def test_a_sabotaged_kernel_is_left_out(faults, cpu_tokens, unchecked, monkeypatch, complaints):
    for path, result in faults.values():
        module, name = path.split(".")
        module = importlib.import_module(f"tokenrail.kernels.cuda.{module}")
        monkeypatch.setattr(module, name, Sabotaged(getattr(module, name), result))
    llm = LLM(small(num_hidden_layers=1), tokenizer=BYTES, backend="cuda")
    assert greedy_tokens(llm) == cpu_tokens
    assert sorted(each.split()[1] for each in complaints()) == sorted(faults)


@runs_kernels
@pytest.mark.parametrize("fault", ["replays nothing", "cannot be captured"])
def test_a_sabotaged_graph_is_left_out(fault, monkeypatch, complaints):
    def capture(graphs, work):
        if fault == "cannot be captured":
            raise RuntimeError("operation not permitted when stream is capturing")
        work()
        return lambda: None

    monkeypatch.setattr(Graphs, "_capture", capture)
    model = small(num_hidden_layers=1)
    assert_ragged_passes_agree(runner_of(model, "cuda"), model, passes=1)
    assert len(complaints()) == 1 and "cannot be CUDA graphs" in complaints()[0]


@needs_gpu
@pytest.mark.parametrize("model_type", sorted(set(ARCHITECTURES) - RECURRENT - PADDED))
def test_bfloat16_replays_graphs(model_type, complaints):
    model = small(model_type, initializer_range=0.03).bfloat16()
    llm = LLM(model, tokenizer=BYTES)
    results = llm.generate(ragged_prompts(2), max_tokens=12, min_tokens=12, seed=0, logprobs=0)
    results += llm.generate(ragged_prompts(16), constraint=JUMPY, seed=0, logprobs=0)
    assert_logprobs_agree(results[:3], model, tolerance=0.15)
    has_grouped_products = torch.cuda.get_device_capability()[0] in (9, 10)
    if has_grouped_products or not any("experts" in name for name, _ in model.named_modules()):
        assert llm._engine.runner.graphs.replays > 8 and not complaints()


@needs_gpu
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt_oss", "deepseek_v3", "lfm2"])
def test_passes_that_are_too_large_for_a_graph(model_type):
    model = small(model_type, max_position_embeddings=8192, initializer_range=0.1)
    llm, random = LLM(model, tokenizer=BYTES), np.random.default_rng(0)
    prompts = [random.integers(3, 250, length).tolist() for length in (5000, 1500, 40, 3)]
    # The last one begins with cached tokens.
    prompts.append(prompts[1][:700] + prompts[0][:1200])
    results = llm.generate(prompts, max_tokens=4, min_tokens=4, seed=0, logprobs=0)
    assert_logprobs_agree(results, model)


@needs_gpu
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "deepseek_v3"])
def test_questions_about_one_document_replay_graphs(model_type):
    dense = {"first_k_dense_replace": 2} if model_type == "deepseek_v3" else {}
    model = small(model_type, max_position_embeddings=8192, initializer_range=0.1, **dense)
    llm, random = LLM(model, tokenizer=BYTES), np.random.default_rng(0)
    document = random.integers(3, 250, 1500).tolist()
    prompts = [document + random.integers(3, 250, 1 + 3 * row).tolist() for row in range(16)]
    results = llm.generate([*prompts, [5, 6]], max_tokens=8, min_tokens=8, seed=0, logprobs=0)
    assert_logprobs_agree(results, model)
    assert any(layout.shared for *_, layout in llm._engine.runner.graphs.captured)


@needs_gpu
def test_a_long_prompt_in_bfloat16():
    model = small(head_dim=64, max_position_embeddings=8192, initializer_range=0.03).bfloat16()
    llm, random = LLM(model, tokenizer=BYTES), np.random.default_rng(0)
    prompts = [[7] * 20 + random.integers(3, 250, length).tolist() for length in (5, 3900)]
    results = llm.generate(prompts, max_tokens=4, min_tokens=4, seed=0, logprobs=0)
    assert_logprobs_agree(results, model, tolerance=0.15)


@needs_gpu
def test_gemma_4_unified(complaints):
    text = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 32}
    text |= {"vocab_size": 256, "sliding_window": 20, "global_head_dim": 32}
    text |= {"use_bidirectional_attention": "vision", "initializer_range": 0.1}
    text |= {"layer_types": ["sliding_attention", "full_attention"]}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("gemma4_unified", text_config=text)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().cuda()
    runner = runner_of(model, "cuda")
    assert_ragged_passes_agree(runner, model, passes=12)
    assert runner.graphs.replays > 4 and not complaints()


@needs_gpu
def test_each_set_of_graphs_has_a_stream_of_its_own():
    # So long a product is split, and needs cuBLAS's workspace.
    weight = torch.randn(1 << 16, 64, device="cuda", dtype=torch.bfloat16)
    array = np.arange(1 << 18, dtype=np.int32) % 3

    def product(numbers):
        return numbers[: len(array)].view(4, -1).to(weight) @ weight

    # There are more than the 32 after which torch hands out the same stream again.
    sets = [Graphs(weight.device, 4) for _ in range(40)]
    for graphs in sets:
        expected = graphs.run("shape", array, product).clone()
        graphs.run("shape", array, product)
    assert len({graphs.stream.cuda_stream for graphs in sets}) == len(sets)
    del sets[:-1]
    gc.collect()
    torch.cuda.empty_cache()
    torch.testing.assert_close(graphs.run("shape", array, product), expected)
    assert graphs.replays == 2


@needs_gpu
def test_graphs_outlive_a_growing_cache_and_see_trained_weights(monkeypatch, complaints):
    monkeypatch.setattr("tokenrail.runner.packed.gpu._FIRST_SHARED_CELLS", 10)
    model = small()
    llm = LLM(model, tokenizer=BYTES)
    prompts = [[row, *range(10, 210)] for row in range(5)]
    for _ in range(2):
        results = llm.generate(prompts, max_tokens=40, min_tokens=40, seed=0, logprobs=0)
        assert_logprobs_agree(results, model)
        ids = torch.tensor(prompts, device="cuda")
        model(ids, labels=ids).loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.05).step()
    assert llm._engine.runner.graphs.replays > 70 and not complaints()


@needs_gpu
def test_lora_under_autocast_replays_graphs(complaints):
    import peft

    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(small(initializer_range=0.03), config).eval()
    llm = LLM(model, tokenizer=BYTES)
    with torch.autocast("cuda", torch.bfloat16):
        results = llm.generate(ragged_prompts(4), max_tokens=9, min_tokens=9, seed=0, logprobs=0)
    assert_logprobs_agree(results, model, tolerance=0.15)
    assert llm._engine.runner.graphs.replays > 8 and not complaints()


@needs_gpu
def test_a_model_that_asks_the_host_runs_without_graphs(complaints):
    class Cautious(torch.nn.SiLU):
        def forward(self, hidden):
            return hidden if hidden.isnan().any() else super().forward(hidden)

    model = small()
    model.model.layers[0].self_attn.o_proj = torch.nn.Sequential(
        model.model.layers[0].self_attn.o_proj, Cautious()
    )
    assert_ragged_passes_agree(runner_of(model, "cuda"), model)
    assert len(complaints()) == 1 and "needs the host" in complaints()[0]


@needs_gpu
def test_a_step_waits_for_the_device_once():
    llm = LLM(small(), tokenizer=BYTES)
    options = {"logprobs": 3, "repetition_penalty": 1.2, "top_p": 0.9, "seed": 0}
    llm.generate(ragged_prompts(16), constraint=JUMPY, **options)
    before = llm._engine.passes
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            llm.generate(ragged_prompts(16), constraint=JUMPY, **options)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [each for each in caught if "called a synchronizing" in str(each.message)]
    assert len(waits) == llm._engine.passes - before


def test_in_the_interpreter():
    run_in_the_interpreter(__file__)
