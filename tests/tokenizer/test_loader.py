import json
import shutil

import pytest
import tokenizers
import transformers

from tests.support import GPT2, SMOL, walks
from tokenrail import Regex, TokenizerError, load_tokenizer
from tokenrail.testing import check_tokenizer
from tokenrail.tokenizer.loader import as_tokenizer

HELLO = [{"role": "user", "content": "Hello"}]


def byte_fallback_tokenizer():
    pieces = [
        "<unk>",
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        "▁",
        "a",
        "t",
        "▁a",
        "at",
        "é",
    ]
    model = tokenizers.models.BPE(
        {p: i for i, p in enumerate(pieces)},
        [("▁", "a"), ("a", "t")],
        unk_token="<unk>",
        byte_fallback=True,
    )
    backend, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", unk_token="<unk>"
    )


@pytest.mark.parametrize(
    "name", [SMOL, GPT2, "FacebookAI/xlm-roberta-base", "glm_moe_dsa", "deepseek_v32"]
)
def test_the_contract_holds(name, family_folders):
    tokenizer = load_tokenizer(family_folders.get(name, name))
    check_tokenizer(tokenizer)
    assert walks(Regex(" ?naïve 你好 🙂"), "naïve 你好 🙂", tokenizer)


def test_byte_fallback_spells_a_character_over_several_tokens():
    tokenizer = as_tokenizer(byte_fallback_tokenizer())
    check_tokenizer(tokenizer)
    assert [tokenizer.token_bytes[token] for token in tokenizer.encode("aé好")] == [
        b" a",
        "é".encode(),
        b"\xe5",
        b"\xa5",
        b"\xbd",
    ]


@pytest.mark.parametrize("wrong", [b"wrong", None, b"\xff"])
def test_the_contract_names_a_wrong_token(wrong):
    tokenizer = load_tokenizer(GPT2)
    tokenizer.token_bytes[31337] = wrong
    with pytest.raises(TokenizerError, match="token 31337"):
        check_tokenizer(tokenizer)


def test_chat_templates_follow_transformers(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "copy")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text(
        "{{ tools | tojson }}{{ eos_token }}"
    )
    oracle = transformers.AutoTokenizer.from_pretrained(folder)
    for alias in (None, "tokenrail:PretrainedTokenizer"):
        for options in ({}, {"tools": [{"name": "é<"}]}):
            found = load_tokenizer(folder, custom_tokenizer=alias).apply_chat_template(
                HELLO, **options
            )
            assert dict(found) == dict(oracle.apply_chat_template(HELLO, **options))


@pytest.mark.parametrize(
    ("alias", "damaged", "message"),
    [
        ("glm_moe_das", None, "Did you mean 'glm_moe_dsa'.*deepseek_v32"),
        ("nowhere.Missing", None, "nowhere.Missing.*ModuleNotFoundError"),
        ("json:loads", None, "json:loads.*from_pretrained"),
        ("glm_moe_dsa", "tokenizer.json", "glm_moe_dsa.*tokenizer.json is corrupt"),
        (None, "tokenizer_config.json", "tokenizer_config.json is corrupt"),
    ],
)
def test_errors_name_the_identifier_and_the_file(alias, damaged, message, tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "copy")
    if damaged:
        (folder / damaged).write_text("{")
    with pytest.raises(TokenizerError, match=message):
        load_tokenizer(folder, custom_tokenizer=alias)


def test_a_template_runs_in_the_sandbox(tokenizer):
    with pytest.raises(TokenizerError, match="chat template.*SecurityError"):
        tokenizer.apply_chat_template(HELLO, chat_template="{{ messages.__class__.__mro__ }}")


def test_remote_code_needs_trust(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "copy")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (folder / "config.json").unlink()
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(TokenizerError, match="trust_remote_code"):
        load_tokenizer(folder)
    assert not (tmp_path / "ran").exists()
