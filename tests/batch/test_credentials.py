"""No file of a batch holds a credential, and none decides whether the batch resumes."""

import json

import pytest

from tokenrail.batch.credentials import without_credentials

SECRET = "hf_notARealSecret"


@pytest.fixture
def run(cli, loaded_once, tmp_path):
    """Run one batch into the folder `out`, with these `model_kwargs`."""
    (tmp_path / "out").mkdir()
    (tmp_path / "in.csv").write_text("text\nOslo\nLima\n")

    def run(model_kwargs, **settings):
        config = {"model": "tiny", "model_kwargs": model_kwargs, **settings}
        (tmp_path / "config.json").write_text(json.dumps(config))
        flags = ["--classify", "--choice", "a", "--choice", "b"]
        flags += ["--config", tmp_path / "config.json", "--review", tmp_path / "out/a.html"]
        return cli("batch", tmp_path / "in.csv", tmp_path / "out/a.jsonl", *flags).output

    return run


@pytest.mark.parametrize(
    ("model_kwargs", "settings"),
    [
        ({"token": SECRET}, {}),
        ({"use_auth_token": SECRET, "revision": "v1"}, {}),
        ({"proxies": {"https": f"http://ann:{SECRET}@proxy.invalid"}}, {}),
        ({"options": [{"apiKey": SECRET}]}, {}),
        ({}, {"api_key": SECRET, "base_url": f"http://server.invalid/v1?key={SECRET}"}),
    ],
)
def test_no_file_has_the_secret(run, tmp_path, model_kwargs, settings):
    assert "has 2 rows" in run(model_kwargs, **settings)
    files = list((tmp_path / "out").iterdir())
    assert len(files) == 4 and not [file for file in files if SECRET in file.read_text()]


def test_another_token_resumes_and_another_revision_does_not(run):
    run({"token": SECRET})
    assert "2 were done before" in run({"token": "hf_other"})
    assert "2 were done before" in run(None)
    assert "another model_kwargs" in run({"token": SECRET, "revision": "v2"})


@pytest.mark.parametrize("others", [{}, {"revision": "v1"}])
@pytest.mark.parametrize("now", [{}, {"token": SECRET}, {"token": "hf_other"}])
def test_an_earlier_state_with_a_token_resumes_and_loses_it(run, tmp_path, others, now):
    run(others)
    state, output = tmp_path / "out/a.jsonl.tokenrail", tmp_path / "out/a.jsonl"
    stamp = json.loads(state.read_text())
    del stamp["keeps_empty_cell"]
    state.write_text(json.dumps(stamp | {"model_kwargs": others | {"token": SECRET}}))
    output.write_text(output.read_text().splitlines(keepends=True)[0])
    assert "1 were done before" in run(others | now)
    assert json.loads(state.read_text()) == stamp


def test_what_is_no_secret_stays():
    data = {"pad_token": "<p>", "eos_token_id": 2, "key_mapping": {"a": "b"}, "revision": "a@b?c"}
    assert without_credentials(data) == data
    url = f"https://ann:{SECRET}@host.invalid/a.gguf?sig={SECRET}"
    assert without_credentials([url]) == ["https://host.invalid/a.gguf"]
