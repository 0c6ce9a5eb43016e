"""`tune`, on a tiny model with random weights and a toy task."""

import contextlib
import enum
import io
import itertools
import json
import shutil
import sys
import zlib

import peft
import pydantic
import pytest
import torch
import transformers

import tokenrail
from tests.server.conftest import serving  # noqa: F401
from tests.support import read_table, save_checkpoint, tiny_model, write_lines
from tokenrail import LLM, ConfigError, Quote, RequestError
from tokenrail.checkpoint.checkpoint import Checkpoint
from tokenrail.tasks.thresholds import Judged
from tokenrail.tuning import trainer
from tokenrail.tuning.adapter import Adapter
from tokenrail.tuning.calibration import calibration_from
from tokenrail.tuning.sequences import TrainingSequence
from tokenrail.types.tuning import digest_of_text


class Kind(enum.Enum):
    BUY = "buy"
    SELL = "sell"


class Trade(pydantic.BaseModel):
    kind: Kind
    thing: Quote | None = None


class Things(pydantic.BaseModel):
    things: list[Quote] = []


WORDS = ["now", "soon", "today", "please", "there", "again", "first", "maybe", "here", "too"]
TRADES = [
    (f"{verb} {thing} {word}", {"kind": kind, "thing": thing})
    for word, thing, (verb, kind) in itertools.product(
        WORDS, ["tea", "rice", "gold"], [("get", "buy"), ("drop", "sell")]
    )
]
EXAMPLES, CASES = TRADES[:48], TRADES[48:]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_checkpoint(tiny_model(hidden_size=64), tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def tuned(base, tmp_path_factory):
    """The folder, and what was printed."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        folder = tokenrail.tune(
            base, Trade, EXAMPLES, tmp_path_factory.mktemp("tuned"), minutes=0.7
        )
    return folder, printed.getvalue()


@pytest.fixture(scope="module")
def llm(tuned):
    return LLM(tuned[0])


def test_the_f1_rises(base, tuned, llm):
    before, after = LLM(base).evaluate(CASES, Trade), llm.evaluate(CASES + EXAMPLES[:1], Trade)
    assert before.f1 < 0.7 and after.f1 > 0.9 and after.also_examples == [len(CASES)]
    assert "F1 before tuning: 0." in tuned[1] and "F1 after tuning: " in tuned[1]
    assert "did not help" not in tuned[1]


def test_it_has_a_short_prompt_spans_and_probabilities(llm):
    (output,) = llm.extract("drop gold too", Trade)
    assert output.value == Trade(kind="sell", thing="gold") and output.logprobs is None
    assert output.fields["/thing"].span == (5, 9)
    kind = output.fields["/kind"]
    assert kind.probabilities == {
        Kind.SELL: kind.confidence,
        Kind.BUY: pytest.approx(1 - kind.confidence),
    }


def test_the_folder_loads_in_peft_and_gives_the_same_answers(tuned, llm):
    folder, texts = tuned[0], [text for text, _ in CASES]
    assert {"adapter_config.json", "tokenrail.json"} <= {each.name for each in folder.iterdir()}
    assert not [each for each in folder.iterdir() if each.is_dir()]
    model = peft.AutoPeftModelForCausalLM.from_pretrained(folder)
    assert any(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)
    expected = [output.value for output in llm.extract(texts, Trade)]
    for options in ({"backend": "pytorch"}, {"quantization": "int8"}):
        assert [each.value for each in LLM(folder, **options).extract(texts, Trade)] == expected


def test_behind_the_server_it_is_asked_in_the_same_way(tuned, llm, serving):  # noqa: F811
    with serving("--model", tuned[0], "--served-model-name", "trades") as server:
        (remote,) = LLM("trades", base_url=f"{server.url}/v1").extract("drop gold too", Trade)
        body = {"texts": "get tea", "schema": Things.model_json_schema()}
        (warning,) = server.http.post("/v1/extract", json=body).json()["warnings"]
        listed = server.http.get("/v1/models").text
    (local,) = llm.extract("drop gold too", Trade)
    assert remote.value == local.value and "another record" in warning
    assert remote.fields["/kind"].probabilities == pytest.approx(
        local.fields["/kind"].probabilities
    )
    assert digest_of_text(EXAMPLES[0][0]) not in listed


def test_another_record_or_examples_get_a_warning(llm):
    with pytest.warns(UserWarning, match="tuned for another record, with the fields kind, thing"):
        assert llm.extract("get tea now", Things)[0].valid
    with pytest.warns(UserWarning, match="no examples or instructions"):
        llm.extract("get tea now", Trade, examples=EXAMPLES[:1])


@pytest.mark.filterwarnings("error")
def test_the_same_record_with_other_descriptions_gets_none(llm):
    schema = Trade.model_json_schema() | {"title": "Deal", "description": "A deal"}
    assert llm.extract("get tea now", schema)[0].value == {"kind": "buy", "thing": "tea"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "format 2.*Upgrade"),
        ({"prompt_version": 2}, "prompt_version 2"),
        ({"form": "song"}, "damaged at 'form'"),
    ],
)
def test_a_folder_of_a_later_release_is_refused(tuned, tmp_path, change, message):
    file = shutil.copytree(tuned[0], tmp_path / "copy") / "tokenrail.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(ConfigError, match=message):
        LLM(file.parent)


def test_a_run_resumes_after_ctrl_c_to_the_same_weights(base, tmp_path, monkeypatch, capsys):
    examples = [(text, {"things": [record["thing"]]}) for text, record in EXAMPLES[:24]]
    step, stops = trainer.Trainer._step, [7]

    def interrupted(self, batch):
        if self.progress.steps in stops:
            stops.clear()
            raise KeyboardInterrupt
        step(self, batch)

    monkeypatch.setattr(trainer.Trainer, "_step", interrupted)
    monkeypatch.setattr(trainer, "_NO_DOUBT", 100)
    with pytest.raises(KeyboardInterrupt):
        tokenrail.tune(base, Things, examples, tmp_path / "a")
    folders = [tokenrail.tune(base, Things, examples, tmp_path / name) for name in "ab"]
    assert "Resuming after step 7" in capsys.readouterr().out
    resumed, whole = ((each / "adapter_model.safetensors").read_bytes() for each in folders)
    assert resumed == whole
    (output,) = LLM(folders[0]).extract("get rice too", Things)
    assert output.value == Things(things=["rice"]) and output.fields["/things/0"].span == (4, 8)


def test_a_run_with_no_time_left_keeps_what_it_has_learnt(base):
    mask = zlib.compress(bytes([0, 0b10100000]))
    sequences, adapter = [TrainingSequence([5, 15], 1, {1: mask})], Adapter(Checkpoint(base), 5)
    run, untrained = trainer.Trainer(adapter, sequences, sequences), adapter.weights[-1].clone()
    run._step(sequences)
    run.progress.seconds = 100
    run.run(60, print)
    assert not adapter.weights[-1].equal(untrained)


def test_from_a_batch_to_a_tuned_model_and_back(tuned, base, cli, tmp_path, caplog):
    """The tuned model labels some texts, and its sure rows tune another for no time at all."""
    schema = json.dumps(Trade.model_json_schema())
    rows = write_lines(tmp_path / "in.jsonl", [{"text": text} for text, _ in [*TRADES, ("", 0)]])
    labelled, flags = tmp_path / "labelled.csv", ["--schema", schema, "--extract"]
    cli("batch", rows, labelled, "-m", tuned[0], *flags, "--min-confidence", 0.5)
    assert [row["needs_review"] for row in read_table(labelled)].count("") >= 50
    done = cli("tune", labelled, tmp_path / "small", "-m", base, *flags, "--minutes", 1e-6)
    assert done.exit_code == 0 and "until the time was up" in done.stdout
    assert "need a review, and are left out" in caplog.text
    tuning = json.loads((tmp_path / "small" / "tokenrail.json").read_text())
    assert ("did not help" in done.stdout) == (tuning["f1_after"] <= tuning["f1_before"])


def test_bad_input_is_refused_before_any_work(base, tuned, tmp_path, monkeypatch):
    def refused(error, message, model=base, examples=EXAMPLES, output="out", **options):
        with pytest.raises(error, match=message):
            tokenrail.tune(model, Trade, examples, tmp_path / output, **options)
        assert not (tmp_path / "out").exists()

    refused(RequestError, "Example 49 is not a valid record", examples=[*EXAMPLES, ("a", {})])
    misquoted = ("a", {"kind": "buy", "thing": "b"})
    refused(RequestError, "Example 49 has 'b'", examples=[*EXAMPLES, misquoted])
    refused(RequestError, "minutes is 0", minutes=0)
    refused(ConfigError, "is an adapter", model=tuned[0])
    refused(ConfigError, "must name its base", model=tiny_model())
    (tmp_path / "notes.txt").write_text("mine")
    refused(ConfigError, "is not a tuned folder", output=".")
    monkeypatch.setitem(sys.modules, "peft", None)
    refused(ConfigError, "the tune extra")


def test_the_loss_is_normalised_over_the_mask(base):
    mask = zlib.compress(bytes([0, 0b10100000]))
    sequences = [
        TrainingSequence([5, 6, 7, 13, 9], 2, {3: mask}),
        TrainingSequence([5, 15], 1, {1: mask}),
    ]
    (ours,) = Adapter(Checkpoint(base), 5).logprobs(sequences)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    logits = model(torch.tensor([[5, 6, 7]])).logits[0, :, [13, 15]].log_softmax(-1)
    assert ours.tolist() == pytest.approx([logits[2, 0].item(), logits[0, 1].item()], abs=0.1)


def test_calibration_brings_confidence_to_the_share_that_is_right():
    sure = [Judged(at, 0.9999, at % 10 > 0) for at in range(300)]
    unsure = [Judged(at, 0.9, at % 2 > 0) for at in range(300)]
    calibration = calibration_from(sure + unsure)
    assert calibration.chance(0.9999) == pytest.approx(0.9, abs=0.02)
    assert calibration.chance(0.9) == pytest.approx(0.5, abs=0.04)
    assert 0.5 < calibration_from([]).chance(0.9) < 0.9
