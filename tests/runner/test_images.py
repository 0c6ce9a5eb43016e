"""Images on the runners: long ones, the trial at first use, a GPU's graphs, and mmproj files."""

import json
from unittest import mock

import gguf
import numpy as np
import pytest
import torch
import transformers

from tests.kernels.launches import recorded_launches
from tests.runner.oracle import runner_of
from tests.support import KERNEL_DEVICE, run_in_the_interpreter, runs_kernels
from tests.vision import asking, noise, own_logprobs, save_tiny_vlm, tiny_vlm
from tests.weights.gguf_files import write_gguf
from tokenrail import LLM, Regex, RequestError
from tokenrail.runner.images import PlacedImage, PromptImages
from tokenrail.runner.vision.tower import Tower
from tokenrail.types.sampling import SamplingParams

GREEDY = {"temperature": 0, "max_tokens": 5, "min_tokens": 5, "logprobs": 0}


def logprobs_of(result):
    return [entry.logprob for entry in result.outputs[0].logprobs]


def test_an_image_that_sees_ahead_is_never_cut_into_pieces(tmp_path, monkeypatch):
    model, processor = save_tiny_vlm("gemma3", tmp_path)
    monkeypatch.setattr("tokenrail.kernels.attention._MOST_SCORES", 1)
    # The images then lie across the ends of the kernels' blocks of 64 keys.
    chat = asking("a " * 48, noise(0), "b " * 40, noise(1), "What is it?")
    for backend in ("cpu", "pytorch"):
        (result,) = LLM(tmp_path, backend=backend).chat(chat, **GREEDY)
        expected = own_logprobs(model, processor, chat, result)
        assert logprobs_of(result) == pytest.approx(expected, abs=2e-3)


def test_a_model_that_treats_images_otherwise_is_refused_and_still_takes_text(tmp_path):
    save_tiny_vlm("gemma3", tmp_path)
    llm = LLM(transformers.AutoModelForImageTextToText.from_pretrained(tmp_path))
    with mock.patch("tokenrail.runner.vision.tower._bidirectional", return_value="none"):
        for _ in range(2):
            with pytest.raises(RequestError, match="takes no images here, as a trial gave logits"):
                llm.chat(asking(noise(0)), max_tokens=1)
    assert llm.chat(asking("Hello"), max_tokens=1)[0].outputs[0].token_ids


def test_a_loaded_model_runs_its_tower_once_and_keeps_no_positions(tmp_path):
    save_tiny_vlm("qwen2_vl", tmp_path)
    model, calls = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path), []
    model.model.visual.register_forward_hook(lambda *_: calls.append(1))
    LLM(model).chat([asking(noise(0), f"Question {n}?") for n in range(8)], max_tokens=1)
    assert len(calls) == 1 and model.model.rope_deltas is None


def test_a_hybrid_reads_an_image_once_for_many_questions(tmp_path):
    save_tiny_vlm("qwen3_5", tmp_path)
    llm = LLM(tmp_path, backend="cpu")
    llm.chat(asking(noise(0), "What is it?"), max_tokens=1)
    with mock.patch.object(llm._engine.runner, "queue", wraps=llm._engine.runner.queue) as queue:
        llm.chat(asking(noise(0), "And who made it?"), max_tokens=1)
    assert queue.called and min(min(call.args[1]) for call in queue.call_args_list) >= 0


def test_an_image_in_a_tools_result_reaches_the_model(tmp_path):
    model, processor = save_tiny_vlm("llava", tmp_path)
    call = {"id": "a", "function": {"name": "look", "arguments": {}}}
    shot = {"role": "tool", "tool_call_id": "a", "content": [{"type": "image", "image": noise(0)}]}
    chat = [*asking("Look."), {"role": "assistant", "tool_calls": [call]}, shot]
    (result,) = LLM(tmp_path, backend="cpu").chat(chat, **GREEDY)
    written = '<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>'
    told = "<tool_response>\n[Image 1, shown below]\n</tool_response>\n\n"
    seen = [chat[0], {"role": "assistant", "content": [{"type": "text", "text": written}]}]
    seen += asking(f"{told}Image 1, from a tool's result:", noise(0))
    expected = own_logprobs(model, processor, seen, result)
    assert logprobs_of(result) == pytest.approx(expected, abs=2e-3)


def test_speculation_changes_no_token_after_an_image(tmp_path):
    save_tiny_vlm("qwen2_vl", tmp_path)
    draft = {"model": str(tmp_path), "num_speculative_tokens": 3}
    options = {"constraint": Regex("(ab|cd|, and ){12}"), "temperature": 0}
    plain, drafted = (
        LLM(tmp_path, speculative=each).chat(asking(noise(0), "ab cd ab"), **options)[0].outputs[0]
        for each in (False, draft)
    )
    assert drafted.token_ids == plain.token_ids


@runs_kernels
@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma3"])
def test_tritons_kernels_after_an_image(kind, tmp_path):
    _, processor = save_tiny_vlm(kind, tmp_path)
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path).to(KERNEL_DEVICE)
    llm, chat = LLM(model, backend="cuda", speculative=False), asking(noise(0, (24, 16)))
    runner = llm._engine.runner
    request = llm._model.requests.of_chat(chat, None, SamplingParams())
    slot = runner.open(keyed := request.prompt_array.tolist())
    slot.images, ids, found, before = request.images, [7, 8, 9], [], runner.graphs.replays
    for tokens in (keyed, ids[:1], ids[1:2]):
        runner.queue(slot, tokens, [len(slot.tokens) + len(tokens) - 1])
        found.append(runner.run()[0].log_softmax(0)[ids[len(found)]].item())
    result = mock.Mock(prompt_token_ids=request.prompt, outputs=[mock.Mock(token_ids=ids)])
    assert found == pytest.approx(own_logprobs(model, processor, chat, result), abs=2e-3)
    assert runner.graphs.replays > before


def test_in_the_interpreter():
    run_in_the_interpreter(__file__, "tritons")


@pytest.mark.parametrize("kind", ["idefics3", "qwen2_5_vl", "gemma3"])
def test_a_step_after_an_image_replays_a_graph_on_the_meta_device(kind):
    pytest.importorskip("triton")
    model, _ = tiny_vlm(kind)
    is_qwen, traits = kind == "qwen2_5_vl", Tower(model.model).traits
    placed = PlacedImage(-1, np.arange(2, 6), torch.empty(4, 64, device="meta"))
    grid = np.array([[0, 1, 2, 2, 2, 2, 4], [0, 1, 2, 2, 3, 3, 4], [0, 1, 2, 3, 2, 3, 4]])
    with recorded_launches([]):
        runner = runner_of(model.to("meta"), "cuda")
        slot = runner.open(prompt := [5, 6, -1, -1, -1, -1, 7])
        slot.images, replays = PromptImages((placed,), traits, grid if is_qwen else None), []
        for tokens in (prompt, [8], [9], [10]):
            runner.queue(slot, tokens, [len(slot.tokens) + len(tokens) - 1])
            runner.run()
            replays.append(runner.graphs.replays)
    # A size's first pass runs as it is.
    assert np.diff(replays).tolist() == [0, 1, 1]


def write_mmproj(model, path, kind="F32", is_old=False):
    """As llama.cpp's converter does, with the gguf package's own names for the tensors."""
    config, vision = model.config, model.config.vision_config
    out = gguf.GGUFWriter(path, "clip")
    out.add_clip_projector_type(config.model_type)
    out.add_vision_projection_dim(config.text_config.hidden_size)
    out.add_vision_image_size(vision.image_size)
    out.add_vision_patch_size(vision.patch_size)
    out.add_vision_embedding_length(vision.hidden_size)
    out.add_vision_block_count(vision.num_hidden_layers)
    out.add_vision_head_count(vision.num_attention_heads)
    out.add_vision_attention_layernorm_eps(vision.layer_norm_eps)
    out.add_vision_image_mean([0.5] * 3)
    out.add_vision_image_std([0.5] * 3)
    out.add_vision_projector_scale_factor(getattr(config, "scale_factor", 1))
    out.add_vision_preproc_image_size(64)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, vision.num_hidden_layers)
    for key, tensor in model.named_parameters():
        if config.model_type == "gemma3":
            key = key.removeprefix("model.").replace("_weight", ".weight")
            key = key.replace("tower.vision_model.", "tower.").replace(
                "tower.", "tower.vision_model."
            )
        if name := names.get_name(key, (".weight", ".bias")):
            data = tensor.detach().numpy() + name.startswith("mm.soft_emb_norm")
            if is_old:
                name = (
                    name.replace("_up", "_down") if "_up" in name else name.replace("_down", "_up")
                )
            own = gguf.GGMLQuantizationType[kind if "attn" in name and data.ndim == 2 else "F32"]
            out.add_tensor(name, gguf.quantize(data, own), raw_dtype=own)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def write_text_side(model, processor, path):
    text = transformers.AutoModelForCausalLM.from_config(model.config.text_config)
    text.model.load_state_dict(model.get_decoder().state_dict())
    text.lm_head.load_state_dict(model.lm_head.state_dict())
    with mock.patch("tests.weights.gguf_files.add_vocabulary", adding(processor.tokenizer)):
        return write_gguf(text, path)


def adding(tokenizer):
    def add_vocabulary(out, size):
        tokens = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
        kinds = [3 if i in tokenizer.added_tokens_decoder else 1 for i in range(len(tokens))]
        merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
        out.add_tokenizer_model("gpt2")
        out.add_tokenizer_pre("smollm")
        out.add_token_list(tokens + [f"[PAD{i}]" for i in range(len(tokens), size)])
        out.add_token_types(kinds + [5] * (size - len(tokens)))
        out.add_token_merges(list(map(" ".join, merges)))
        out.add_eos_token_id(2)
        out.add_chat_template(tokenizer.chat_template)

    return add_vocabulary


@pytest.mark.parametrize("kind", ["idefics3", "gemma3"])
def test_a_gguf_file_sees_with_its_mmproj_file(kind, tmp_path):
    model, processor = tiny_vlm(kind)
    path, chat = (
        write_text_side(model, processor, tmp_path / "a-F32.gguf"),
        asking(noise(0), "Who?"),
    )
    with pytest.raises(RequestError, match="no mmproj file"):
        LLM(path).chat(chat)
    for backend, own_type, is_old, error in [
        ("cpu", "F32", False, 2e-3),
        ("pytorch", "F32", True, 2e-3),
        ("cpu", "Q8_0", False, 0.2),
    ]:
        write_mmproj(model, tmp_path / "mmproj-a.gguf", own_type, is_old)
        (result,) = LLM(path, backend=backend).chat(chat, **GREEDY)
        expected = own_logprobs(model, processor, chat, result)
        assert logprobs_of(result) == pytest.approx(expected, abs=error)
