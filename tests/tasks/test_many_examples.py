"""More examples than a prompt should hold."""

import json
import logging
from typing import Literal

import pydantic
import pytest

from tests.models.mock_server import MockServer
from tests.support import SMOL, read_table, write_lines
from tokenrail import LLM, Quote
from tokenrail.grammar.schema.options import Option
from tokenrail.models import embedding
from tokenrail.tasks import votes
from tokenrail.tasks.decide import Decision

THINGS = ["lamp", "chair", "kettle", "violin", "ladder", "mirror", "carpet", "bicycle", "东京塔"]
ORDERS = [(f"Order {n}: send a {thing}", {"thing": thing}) for thing in THINGS for n in range(10)]
# The labels' names say nothing, and no text shares a telling word with its label's examples.
TICKETS = [
    *((text, "k1") for text in ("My puppy is ill", "The kitten sleeps", "A hamster escaped")),
    *((text, "k2") for text in ("It rains all day", "Snow is coming", "A storm tonight")),
    *((text, "k3") for text in ("Pay my invoice", "A loan from the bank", "Cash for coins")),
]
NEW_TICKETS = {"Dog barks": "k1", "Sunny forecast": "k2", "Money transfer": "k3"}
Kind = Literal["k1", "k2", "k3", "k4", "k5", "k6", "k7"]


class Order(pydantic.BaseModel):
    thing: Quote | None = None


@pytest.fixture
def served():
    servers = []

    def start(answer):
        servers.append(server := MockServer([answer]))
        return server, LLM("m", base_url=server.url, api_key="key")

    yield start
    for server in servers:
        server.stop()


def last_prompt(server):
    return server.bodies[-1]["messages"][-1]["content"]


@pytest.mark.parametrize("thing", ["violin", "东京塔"])
def test_a_served_model_is_shown_the_examples_that_suit_the_text(served, thing):
    server, llm = served(json.dumps({"thing": thing}))
    (output,) = llm.extract(f"Is the {thing} on its way?", Order, examples=ORDERS)
    assert output.value == Order(thing=thing)
    assert last_prompt(server).count(f"send a {thing}") == last_prompt(server).count("Order ") == 8


def test_up_to_eight_are_all_shown_in_their_order(served):
    server, llm = served('{"thing": "lamp"}')
    llm.extract("A lamp", Order, examples=ORDERS[::10][:8])
    assert [each for each in last_prompt(server).split() if each in THINGS][:8] == THINGS[:8]


def test_long_examples_fit_a_small_context():
    filler = "Nothing else is agreed here. " * 2000
    examples = [(f"{filler}{text}. {filler}", record) for text, record in ORDERS[::5]]
    (output,) = LLM(SMOL, max_seq_len=2048).extract("Send a violin", Order, examples=examples)
    assert output.value == Order(thing="violin")


def test_the_nearest_examples_vote_by_their_meaning(smol):
    outputs = smol.extract(list(NEW_TICKETS), Kind, examples=TICKETS)
    assert [output.value for output in outputs] == list(NEW_TICKETS.values())
    for output in outputs:
        report = output.fields[""]
        assert len(report.probabilities) == 7
        assert sum(report.probabilities.values()) == pytest.approx(1)
        assert report.confidence == report.probabilities[output.value]


def test_a_long_example_counts_to_its_end(served):
    server, llm = served("k2")
    examples = [("Nothing is new here. " * 70 + text, label) for text, label in TICKETS]
    llm.extract("Snow is coming", Kind, examples=examples)
    assert "Snow is coming\nLabel: k2" in last_prompt(server)


def test_they_vote_on_a_field_too(smol):
    record = pydantic.create_model("Ticket", kind=(Kind, ...), is_urgent=(bool, False))
    examples = [(text, {"kind": kind}) for text, kind in TICKETS]
    outputs = smol.extract(list(NEW_TICKETS), record, examples=examples)
    assert [output.value.kind for output in outputs] == list(NEW_TICKETS.values())


def test_a_served_model_chooses_among_the_likeliest_labels(served):
    server, llm = served("k2")
    (output,) = llm.extract("Sunny forecast", Kind, examples=TICKETS)
    assert output.value == "k2" and last_prompt(server).count('- "k') == 5


def test_a_label_with_no_example_can_win_and_a_sure_model_decides_a_close_vote():
    options = list(map(Option, ["k1", "k2", "k3", "football"]))
    voted = votes.Voters(options, TICKETS).votes_on("Who won the football?")
    assert max(voted.shares, key=voted.shares.get) == "football"
    close = voted._replace(shares={"k1": 0.6, "k2": 0.3, "k3": 0.05, "football": 0.05})
    assert close.joined(Decision("k2", 0.99)).value == "k2"
    assert close.joined(Decision("k3", 0.6)).value == "k1"


def test_votes_that_say_nothing_of_the_labels_leave_it_to_the_model():
    examples = [(thing, label) for thing in THINGS for label in "ab"]
    voted = votes.Voters([Option("a"), Option("b")], [*examples, ("piano", "a")]).votes_on("piano")
    assert voted.joined(Decision("b", 0.6, {"a": 0.4, "b": 0.6})).probabilities[
        "b"
    ] == pytest.approx(0.6)


def test_without_the_embedding_model_spelling_decides_and_a_warning_says_so(monkeypatch, caplog):
    monkeypatch.setattr(embedding, "MODEL", "/no/such/folder")
    monkeypatch.setattr(votes, "embedder", embedding.embedder.__wrapped__)
    with caplog.at_level(logging.WARNING):
        examples = [(text, record["thing"][::-1]) for text, record in ORDERS]
        voters = votes.Voters([Option(thing[::-1]) for thing in THINGS], examples)
    shares = voters.votes_on("Two violins").shares
    assert max(shares, key=shares.get) == "niloiv" and "spelling alone" in caplog.text


def test_a_batch_classifies_with_them_and_marks_what_is_unsure(cli, tmp_path):
    examples = write_lines(tmp_path / "e.jsonl", [{"text": t, "label": k} for t, k in TICKETS])
    rows = write_lines(tmp_path / "in.jsonl", [{"text": t} for t in ["Snow is coming", "Hm", ""]])
    flags = ["--classify", *(f"--choice=k{n}" for n in (1, 2, 3)), "--min-confidence", 0.95]
    cli("batch", rows, tmp_path / "out.jsonl", "-m", SMOL, "--examples", examples, *flags)
    sure, unsure, failed = read_table(tmp_path / "out.jsonl")
    assert (sure["label"], sure["needs_review"]) == ("k2", None)
    assert unsure["needs_review"] == failed["needs_review"] == "(record)"
