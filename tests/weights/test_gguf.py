"""GGUF files as users bring them: whole, in parts, broken, and of other architectures."""

import random
import shutil
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest

from tests.support import BYTES, tiny_model
from tests.weights.gguf_files import write_gguf
from tokenrail import LLM, Choice, ConfigError, TokenrailError
from tokenrail.checkpoint import gguf_file

QUESTION = [{"role": "user", "content": "Yes or no?"}]


def small(model_type="llama"):
    return tiny_model(model_type, vocab_size=300, attention_bias=False, mlp_bias=False)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return Path(write_gguf(small(), tmp_path_factory.mktemp("gguf") / "tiny.gguf", "Q8_0"))


def answer(name, **settings):
    result = LLM(name, backend="cpu", **settings).chat(QUESTION, temperature=0, max_tokens=8)[0]
    return result.prompt_token_ids, result.outputs[0].token_ids


def test_a_file_brings_its_tokenizer_template_and_stop_ids(whole, cli):
    llm = LLM(whole, backend="cpu")
    result = llm.chat(QUESTION, constraint=Choice(["yes", "no"]))[0]
    assert llm.tokenizer.decode(result.prompt_token_ids).endswith(
        "<|im_start|>user\nYes or no?<|im_end|>\n<|im_start|>assistant\n"
    )
    assert llm.tokenizer.stop_ids == [2, 0] and result.outputs[0].value in ("yes", "no")
    done = cli("generate", "-m", whole, "Hi", "--choice", "one", "--quantization", "int4")
    assert done.stdout.strip() == "one"


@pytest.mark.parametrize("custom_tokenizer", [None, "glm_moe_dsa"])
def test_the_header_is_parsed_once(custom_tokenizer, whole, tmp_path, monkeypatch):
    read, parsed = gguf_file._read, []
    monkeypatch.setattr(gguf_file, "_read", lambda path: parsed.append(path) or read(path))
    LLM(shutil.copy(whole, tmp_path), backend="cpu", custom_tokenizer=custom_tokenizer)
    assert len(parsed) == 1


def test_custom_tokenizer_applies(whole):
    tokenizer = LLM(whole, backend="cpu", custom_tokenizer="glm_moe_dsa").tokenizer
    assert type(tokenizer).__name__ == "GlmTokenizer" and len(tokenizer) == 300


def test_a_model_in_parts(whole, tmp_path):
    write_gguf(small(), tmp_path / "tiny.gguf", "Q8_0", split_max_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    assert answer(first) == answer(whole)
    with pytest.raises(ConfigError, match="Give its first part"):
        answer(second)
    third.unlink()
    with pytest.raises(ConfigError, match="00003-of-00003"):
        answer(first)


def test_a_folder_with_one_file_and_a_file_as_ollama_keeps_it(whole, tmp_path):
    def add_a_tower(_, tensors):
        tensors["v.blk.0.attn_q.weight"] = np.ones((4, 32), np.float32), "F32"

    blob = write_gguf(small(), tmp_path / "sha256-0123", "Q8_0", change=add_a_tower)
    shutil.copy(whole, tmp_path / "a.gguf")
    (tmp_path / "config.json").write_text("{}")
    assert answer(blob) == answer(tmp_path) == answer(whole)
    shutil.copy(whole, tmp_path / "b.gguf")
    with pytest.raises(ConfigError, match="several GGUF files. Give one of: a.gguf, b.gguf"):
        answer(tmp_path)


@pytest.mark.parametrize(("at", "value"), [(0, 1), (4, 0), (4, 2)])
def test_a_wrong_type_or_offset_is_refused(at, value, whole, tmp_path):
    data, name = bytearray(whole.read_bytes()), b"blk.0.attn_v.weight"
    # After the name come the number of dimensions, two sizes, the type and the offset.
    struct.pack_into("<I", data, data.index(name) + len(name) + 20 + at, value)
    (path := tmp_path / "bad.gguf").write_bytes(data)
    with pytest.raises(ConfigError, match="corrupt: its tensor .* is at byte"):
        LLM(path, backend="cpu")


def test_qwen3_5_with_joined_matrices_and_a_block_that_guesses(tmp_path):
    def as_newer_converters_write(out, tensors):
        for joined, parts in [
            ("attn_qkv_gate", ("attn_qkv", "attn_gate")),
            ("ssm_beta_alpha", ("ssm_beta", "ssm_alpha")),
        ]:
            rows = [tensors.pop(f"blk.0.{part}.weight")[0] for part in parts]
            tensors[f"blk.0.{joined}.weight"] = np.concatenate(rows), "F32"
        out.add_block_count(3)
        out.add_nextn_predict_layers(1)
        tensors["blk.2.nextn.enorm.weight"] = np.ones(64, np.float32), "F32"

    model = small("qwen3_5_text")
    newer = write_gguf(model, tmp_path / "a.gguf", change=as_newer_converters_write)
    assert answer(newer) == answer(write_gguf(model, tmp_path / "b.gguf"))


@pytest.mark.parametrize(
    ("model_type", "change", "cause"),
    [
        ("mixtral", lambda out, _: out.add_expert_used_count(5), "uses 5 of its 4 experts"),
        ("mixtral", lambda out, _: out.add_expert_count(3), r"ffn_gate_inp.weight has the shape"),
        (
            "gpt_oss",
            lambda _, found: found.pop("blk.1.attn_sinks.weight"),
            "no tensor blk.1.attn_s",
        ),
        ("lfm2", lambda out, _: out.add_head_count_kv([0]), "no number for layer 1"),
        (
            "qwen3_5_text",
            lambda out, _: out.add_ssm_group_count(4),
            "attn_qkv.weight has the shape",
        ),
    ],
)
@pytest.mark.parametrize("backend", ["cpu", "pytorch"])
def test_settings_that_do_not_fit_the_layers_are_refused(
    model_type, change, cause, backend, tmp_path
):
    path = write_gguf(small(model_type), tmp_path / "a.gguf", change=change)
    with pytest.raises(ConfigError, match=cause):
        LLM(path, backend=backend)


def test_an_adapter_is_named_as_one(tmp_path):
    path = write_gguf(small(), tmp_path / "a.gguf", change=lambda out, _: out.add_type("adapter"))
    with pytest.raises(ConfigError, match="is a LoRA adapter.*llama-export-lora"):
        LLM(path)


def test_scaling_that_transformers_would_drop_is_refused(tmp_path):
    def scale(out, _):
        out.add_rope_scaling_factor(4.0)
        out.add_expert_count(2)

    with pytest.raises(ConfigError, match="drops its RoPE scaling"):
        LLM(write_gguf(small("qwen2"), tmp_path / "a.gguf", change=scale), backend="pytorch")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: b"version https://git-lfs", "Git LFS"),
        (lambda data: b"<html>" + data, "not a GGUF file"),
        (lambda data: data[:6], "cut off"),
        (lambda data: data[:2000], "cut off"),
        (lambda data: data[:-300], "cut off"),
        (lambda data: data[:4] + b"\x09" + data[5:], "version 9"),
        (lambda data: data.replace(b"llama", b"lemur"), "architecture 'lemur'"),
        (lambda data: data.replace(b"smollm", b"smelly"), "pre-tokenizer 'smelly'.*tokenizer="),
        (lambda data: data.replace(b"gpt2", b"rwkv"), "tokenizer of the kind 'rwkv'"),
        (lambda data: data.replace(b"block_count", b"block_mount"), "llama.block_count is missing"),
        (lambda data: data.replace(b"1.ffn_down", b"1.ffn_dawn"), "no tensor blk.1.ffn_down"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(spoil, cause, whole, tmp_path):
    (path := tmp_path / "bad.gguf").write_bytes(spoil(whole.read_bytes()))
    with pytest.raises(ConfigError, match=cause):
        LLM(path, backend="cpu")


@pytest.mark.parametrize(
    ("name", "data", "kind", "cause"),
    [
        ("blk.0.attn_sinks.weight", np.ones(4, np.float32), "F32", "no use for its tensor"),
        ("blk.0.ffn_up.weight", np.ones((96, 32), np.float32), "F32", r"shape \(96, 32\)"),
        ("blk.0.ffn_up.weight", np.ones((96, 64), np.int8), "I8", "as I8"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused(name, data, kind, cause, tmp_path):
    path = tmp_path / "bad.gguf"
    write_gguf(small(), path, change=lambda _, tensors: tensors.update({name: (data, kind)}))
    with pytest.raises(ConfigError, match=cause):
        LLM(path, backend="cpu")


def test_a_missing_file_and_a_dtype_are_refused(whole):
    with pytest.raises(ConfigError, match="There is no file"):
        LLM("models/missing.gguf")
    with pytest.raises(ConfigError, match="keep the file's own types"):
        LLM(whole, backend="cpu", dtype="bfloat16")


def test_a_dtype_still_takes_a_mixture_to_the_stock_layers(tmp_path):
    llm = LLM(write_gguf(small("qwen3_moe"), tmp_path / "a.gguf"), backend="cpu", dtype="bfloat16")
    assert str(llm._engine.runner._model.view.dtype) == "torch.bfloat16"


@pytest.mark.parametrize("model_type", ["llama", "qwen3_5_moe_text"])
def test_a_damaged_header_loads_or_is_refused(model_type, tmp_path):
    whole = Path(write_gguf(small(model_type), tmp_path / "whole.gguf", "Q8_0"))
    reader, chance, outcomes = gguf.GGUFReader(whole), random.Random(0), set()
    settings_end = reader.fields["tokenizer.ggml.tokens"].offset + 60
    places = [*range(settings_end), *range(reader.tensors[0].field.offset, reader.data_offset)]
    for index in range(150):
        data = bytearray(whole.read_bytes())
        data[chance.choice(places)] = chance.choice([0, 1, 7, 64, 255])
        (path := tmp_path / f"{index}.gguf").write_bytes(data)
        try:
            LLM(path, backend="cpu", tokenizer=BYTES).generate([[5, 6]], max_tokens=2)
            outcomes.add("loads")
        except TokenrailError as error:
            outcomes.add(type(error).__name__)
    assert outcomes == {"loads", "ConfigError"}
