"""Images in conversations, against transformers' own processor and forward pass."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pydantic
import pytest

import tokenrail
from tests.models.mock_server import completion
from tests.runner.oracle import JUMPY
from tests.vision import FAMILIES, asking, data_url, encoded, noise, own_logprobs, save_tiny_vlm
from tokenrail import LLM, RequestError
from tokenrail.documents.images import pages_of
from tokenrail.runner.fused.runner import FusedRunner
from tokenrail.runner.vision.tower import Tower
from tokenrail.types.sampling import SamplingParams

GREEDY = {"temperature": 0, "max_tokens": 6, "logprobs": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_tiny_vlm("idefics3", folder := tmp_path_factory.mktemp("vlm"))
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder, backend="cpu")


def logprobs_of(results):
    return [[entry.logprob for entry in result.outputs[0].logprobs] for result in results]


def assert_agrees(llm, model, processor):
    # So few that passes end within images.
    llm._engine.runner.step_tokens = 13
    chats = [
        asking(noise(0), "What is it?"),
        asking("Only text"),
        asking(noise(1), "What is it?"),
        asking(noise(0), "And who?"),
        asking("Is", noise(1), noise(3, (40, 3)), "like", noise(2, (30, 70)), "?"),
    ]
    results = llm.chat(chats, constraint=JUMPY, max_tokens=30, logprobs=0, seed=0)
    for chat, result, found in zip(chats, results, logprobs_of(results), strict=True):
        assert found == pytest.approx(own_logprobs(model, processor, chat, result), abs=2e-3)


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_ragged_batch_of_texts_and_images(kind, tmp_path):
    model, processor = save_tiny_vlm(kind, tmp_path)
    for backend in ("cpu", "pytorch"):
        llm = LLM(tmp_path, backend=backend)
        is_fused = backend == "cpu" and kind != "llava_next"
        assert isinstance(llm._engine.runner, FusedRunner) == is_fused
        assert_agrees(llm, model, processor)


def test_images_of_one_size_keep_their_own_answers(llm):
    chats, alone = [asking(noise(seed), "What is it?") for seed in range(3)], []
    for chat in chats:
        llm.reset_prefix_cache()
        alone += logprobs_of(llm.chat(chat, **GREEDY))
    assert len(set(map(tuple, alone))) == 3
    for order in ([0, 1, 2], [2, 0, 1, 0], [1]):
        found = logprobs_of(llm.chat([chats[index] for index in order], **GREEDY))
        assert found == [alone[index] for index in order]


def test_questions_about_one_image_read_it_once(llm, tmp_path):
    (path := tmp_path / "a.png").write_bytes(encoded(image := noise(9)))
    sources, runner = [image, path, image.copy(), image] * 2, llm._engine.runner
    with (
        mock.patch.object(Tower, "encode", autospec=True, side_effect=Tower.encode) as tower,
        mock.patch.object(runner, "queue", wraps=runner.queue) as queue,
    ):
        chats = [asking(source, f"Question {n}?") for n, source in enumerate(sources)]
        results = llm.chat(chats[:5], max_tokens=1) + llm.chat(chats[5:], max_tokens=1)
    assert tower.call_count == 1
    read = sum(token < 0 for call in queue.call_args_list for token in call.args[1])
    assert read == results[0].prompt_token_ids.count(llm.tokenizer.added_tokens["<image>"]) > 0


def test_text_loads_no_tower_and_a_marker_in_it_stays_text(folder):
    llm = LLM(folder, backend="cpu")
    llm.chat(asking("Hello"), max_tokens=2)
    assert not {"tower", "processor"} & vars(llm._model.requests.vision._parts).keys()
    plain, marked = llm.chat([asking(noise(0), text) for text in ("a", "<image>")], max_tokens=1)
    token = llm.tokenizer.added_tokens["<image>"]
    assert plain.prompt_token_ids.count(token) == marked.prompt_token_ids.count(token)


def test_a_quantised_tower_is_near_the_exact_one(llm, folder):
    exact, rounded = (
        each._model.requests.of_chat(asking(noise(0)), None, SamplingParams()).images.placed[0]
        for each in (llm, LLM(folder, quantization="int8"))
    )
    assert 0 < (rounded.features - exact.features).std() / exact.features.std() < 0.1


def test_the_pages_of_a_tiff_file_are_images_in_a_row(llm):
    pages = [noise(0), noise(1)]
    url = data_url(encoded(pages[0], "TIFF", save_all=True, append_images=pages[1:]))
    joined = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
    first, second = logprobs_of(llm.chat([joined, asking(*pages)], **GREEDY))
    assert first == second


def test_what_cannot_take_an_image_says_so(llm, tiny):
    with pytest.raises(RequestError, match="takes no images here, as its type is llama"):
        tiny.chat(asking(noise(0)))
    with pytest.raises(RequestError, match="may have 16 images"):
        llm.chat(asking(*[noise(0)] * 17))
    with pytest.raises(RequestError, match="shows 2 images, and the messages have 1"):
        llm.chat([{"role": "system", "content": "<image>"}, *asking(noise(0))])


def test_extract_quotes_from_a_transcript(llm, tmp_path):
    class Note(pydantic.BaseModel):
        word: tokenrail.Quote

    (good := tmp_path / "a.PNG").write_bytes(encoded(noise(0)))
    (bad := tmp_path / "b.png").write_bytes(good.read_bytes()[:500])
    with mock.patch("tokenrail.tasks.transcribe._PAGE_TOKENS", 12):
        first, damaged, second = llm.extract([good, bad, noise(0)], Note)
    assert first.source[slice(*first.fields["/word"].span)] == first.value.word
    assert second.source == first.source and "damaged" in damaged.error


def test_encoding_an_image_holds_up_no_other_request(llm):
    has_begun, may_end, encode = threading.Event(), threading.Event(), Tower.encode

    def slow(tower, inputs):
        has_begun.set()
        assert may_end.wait(60)
        return encode(tower, inputs)

    known, new = asking(noise(0), "Who?"), asking(noise(77), "Who?")
    llm.chat(known, **GREEDY)
    with mock.patch.object(Tower, "encode", slow), ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(llm.chat, new, **GREEDY)
        assert has_begun.wait(60)
        assert len(llm.chat([asking("Hello"), known], **GREEDY)) == 2 and not waiting.done()
        may_end.set()
    assert waiting.result()[0].outputs[0].token_ids


def test_a_template_that_only_the_processor_has_is_used(llm, folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    template = (path := tmp_path / "chat_template.jinja").read_text()
    path.unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    found, expected = (
        each.chat(asking(noise(0), "Who?"), **GREEDY) for each in (LLM(tmp_path), llm)
    )
    assert logprobs_of(found) == logprobs_of(expected)


def test_another_server_gets_an_upright_image_in_its_place(served):
    server, llm = served([completion("yes")])
    llm.chat(asking("Is", noise(0), "red?"), constraint=tokenrail.Choice(["yes", "no"]))
    before, image, after = server.bodies[-1]["messages"][-1]["content"][:3]
    assert (before["text"], after["text"][:4]) == ("Is", "red?")
    assert next(pages_of(image["image_url"]["url"])).tobytes() == noise(0).tobytes()


def test_the_command_line(llm, folder, cli, tmp_path):
    (path := tmp_path / "a.png").write_bytes(encoded(noise(0)))
    options = ["--regex", "[a-z]{12}", "--temperature", 0, "--backend", "cpu"]
    done = cli("generate", "-m", folder, "--image", path, "What is it?", *options)
    chat = asking(path, "What is it?")
    expected = tokenrail.generate(llm, chat, tokenrail.Regex("[a-z]{12}"), temperature=0)
    assert done.stdout.strip() == expected
