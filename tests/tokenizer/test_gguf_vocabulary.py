"""A GGUF file's vocabulary gives the ids of the tokenizer that it was made from."""

import json
from pathlib import Path

import gguf
import mistral_common
import pytest
import sentencepiece
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

import tokenrail
from tests.support import GPT2, SMOL
from tokenrail.checkpoint.checkpoint import Checkpoint
from tokenrail.tokenizer.gguf_words import WORDS

PIECES = [*" \n\t\r.,'\"{}:0129aeIs", "  ", "the", " Hello", "'ll", "é", "日本語", "🦙", "न्द"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=25).map("".join)


def loaded(path, model, tokens, kinds, **settings):
    out = gguf.GGUFWriter(path, "llama")
    out.add_tokenizer_model(model)
    out.add_token_list(tokens)
    out.add_token_types(kinds)
    for name, value in settings.items():
        getattr(out, f"add_{name}")(value)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.close()
    return tokenrail.load_tokenizer(path)


@pytest.mark.parametrize(("name", "pre"), [(SMOL, "smollm"), (GPT2, "gpt-2")])
def test_a_byte_level_vocabulary(name, pre, tmp_path):
    oracle = tokenizers.Tokenizer.from_file(str(Checkpoint(name).require("tokenizer.json")))
    ids, special = range(oracle.get_vocab_size()), oracle.get_added_tokens_decoder()
    merges = [" ".join(pair) for pair in json.loads(oracle.to_str())["model"]["merges"]]
    tokens, kinds = [*map(oracle.id_to_token, ids)], [3 if i in special else 1 for i in ids]
    # Converters fill a vocabulary up to the model's size.
    tokens, kinds = [*tokens, "[PAD]"], [*kinds, 5]
    own = loaded(tmp_path / "v.gguf", "gpt2", tokens, kinds, tokenizer_pre=pre, token_merges=merges)
    assert own.token_bytes == tokenrail.load_tokenizer(name).token_bytes

    @given(TEXTS)
    @settings(max_examples=200)
    def agrees(text):
        text += "<|endoftext|>" + text
        assert own.encode(text, add_special_tokens=True) == oracle.encode(text).ids

    agrees()


def test_a_sentencepiece_vocabulary(tmp_path):
    path = Path(mistral_common.__file__).parent / "data" / "tokenizer.model.v1"
    oracle = sentencepiece.SentencePieceProcessor(str(path))
    ids = range(len(oracle))
    kinds = [2, 3, 3, *(6 if oracle.is_byte(token) else 1 for token in ids[3:])]
    tokens, scores = [*map(oracle.id_to_piece, ids)], [*map(oracle.get_score, ids)]
    own = loaded(tmp_path / "v.gguf", "llama", tokens, kinds, token_scores=scores)
    assert own.stop_ids == [2] and own.bytes_of(oracle.piece_to_id("<0x0A>")) == b"\n"

    @given(TEXTS)
    @settings(max_examples=300)
    def agrees(text):
        assert own.encode(text, add_special_tokens=True) == [1, *oracle.encode(text)]
        assert own.decode(own.encode(text)) == text

    agrees()


@pytest.mark.parametrize(
    ("template", "adds", "start"),
    [("Hi", True, [1]), ("{{ bos_token }}Hi", True, [1]), ("Hi", False, [])],
)
def test_add_bos_token_begins_a_chat_once(template, adds, start, tmp_path):
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    settings = {"token_scores": [0.0] * 260, "add_bos_token": adds, "chat_template": template}
    own = loaded(tmp_path / "v.gguf", "llama", tokens, [2, 3, 3, *[6] * 256, 1], **settings)
    ids = own.apply_chat_template([{"role": "user", "content": "a"}], return_dict=False)
    assert ids == start + own.encode("Hi")


@pytest.mark.parametrize(("kind", "stops"), [(3, [0, 1, 2]), (1, [0, 2])])
def test_the_end_tag_stops_only_if_it_is_a_control_token(kind, stops, tmp_path):
    tokens = ["<|im_end|>", "</s>", "[EOT]", "a", "b", "ab"]
    settings = {"tokenizer_pre": "qwen2", "token_merges": ["a b"]}
    own = loaded(tmp_path / "v.gguf", "gpt2", tokens, [3, kind, 3, 1, 1, 1], **settings)
    assert sorted(own.stop_ids) == stops


@pytest.mark.parametrize("name", WORDS)
def test_each_pre_tokenizer_keeps_all_of_a_text(name, tmp_path):
    tokens = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "he"]
    settings = {"tokenizer_pre": name, "token_merges": ["h e"]}
    own = loaded(tmp_path / "v.gguf", "gpt2", tokens, [1] * 257, **settings)
    ids = own.encode(text := "".join(PIECES))
    assert 256 in ids and own.decode(ids) == text
