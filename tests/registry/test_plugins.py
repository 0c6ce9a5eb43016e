import base64
import re

import pytest

from tokenrail import ConfigError, ConstraintError, TokenizerError, load_tokenizer
from tokenrail.registry.plugins import installed


def hook(name, body, arguments="register"):
    return f"@hookimpl\ndef {name}({arguments}):\n    {body}\n"


def test_an_installed_tokenizer_works_beside_a_broken_plugin(
    example_plugins, add_plugin, cli, tokenizer, tmp_path
):
    add_plugin("broken", "raise RuntimeError('no luck')")
    ranks = dict.fromkeys(
        [*(bytes([byte]) for byte in range(256)), *filter(None, tokenizer.token_bytes)]
    )
    (tmp_path / "tokenizer.model").write_text(
        "".join(f"{base64.b64encode(data).decode()} {i}\n" for i, data in enumerate(ranks))
    )
    listing = cli("plugins").stdout
    for line in ("tiktoken +tokenrail-tiktoken", ".mbox +tokenrail-example", ".csv +tokenrail"):
        assert re.search(line, listing)
    assert all(text in listing for text in ("no luck", "llguidance", "Models:", "Formats:"))
    assert "passes" in cli("plugins", "--check", "tiktoken", "--model", tmp_path).stdout
    from_file = load_tokenizer(tmp_path / "tokenizer.model", custom_tokenizer="tiktoken")
    assert len(from_file) == len(ranks) + 256


def test_an_alias_that_is_claimed_twice_cannot_be_used(add_plugin, cli):
    add_plugin("rival", hook("register_tokenizers", "register('glm_moe_dsa', 'a.B')"))
    assert "claimed more than once" in cli("plugins").stdout
    with pytest.raises(TokenizerError, match="claimed by rival and by tokenrail"):
        load_tokenizer(".", custom_tokenizer="glm_moe_dsa")


@pytest.mark.parametrize(
    ("kind", "name", "error"),
    [
        ("models", "mine", ConfigError),
        ("readers", ".mine", ConfigError),
        ("formats", "myFormat", ConstraintError),
    ],
)
def test_each_hook_registers_and_reports_a_clash(kind, name, error, add_plugin):
    source = hook(f"register_{kind}", f"register({name!r}, 'builtins:dict')")
    add_plugin("first", source)
    # A format's string is a regex, and no path.
    assert getattr(installed(), kind).resolve(name) == (
        "builtins:dict" if kind == "formats" else dict
    )
    add_plugin("second", source)
    with pytest.raises(error, match="claimed by second and by first"):
        getattr(installed(), kind).resolve(name)


@pytest.mark.parametrize(
    ("source", "report"),
    [
        (hook("register_tokenizer", "pass"), "Did you mean 'register_tokenizers'"),
        (hook("register_reader", "pass"), "Did you mean 'register_readers'"),
        (hook("register_formats", "pass", "registr"), "'registr'. Did you mean 'register'"),
        (hook("register_formats", "pass", "register, name"), "Unknown argument 'name'"),
        (hook("register_formats", "pass", ""), "Give it one argument, register"),
    ],
)
def test_a_mistaken_hook_is_reported_and_the_others_count(source, report, add_plugin, cli):
    add_plugin("slip", source + hook("register_models", "register('mine', dict)"))
    assert re.search(f"of slip .*{report}", cli("plugins").stdout)
    assert installed().models.resolve("mine") is dict


@pytest.mark.parametrize(
    ("source", "report"),
    [
        ("def register_models(register): register('mine', dict)", "Mark each with @tokenrail"),
        (hook("register_models", "register('mine', dict); 1 / 0"), "ZeroDivisionError"),
        (hook("register_models", "register(dict, 'mine')"), "takes a name first"),
    ],
)
def test_a_name_that_is_missing_tells_of_the_plugin_that_failed(source, report, add_plugin):
    add_plugin("slip", source)
    with pytest.raises(ConfigError, match=f"Unknown kind of model 'mine'.*of slip .*{report}"):
        installed().models.resolve("mine")


def test_an_optional_hook_of_a_later_release_is_no_mistake(add_plugin):
    add_plugin("ahead", "@hookimpl(optionalhook=True)\ndef register_later(register): pass")
    assert installed().failures == []
