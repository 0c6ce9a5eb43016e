"""A model that no fast runner suits is told apart from a fault of ours."""

import logging

import pytest

from tests.support import BYTES, tiny_model
from tokenrail import LLM
from tokenrail.runner.padded.runner import PaddedRunner


def errors_in(caplog):
    return [record.exc_info[0] for record in caplog.records if record.levelno >= logging.ERROR]


def test_a_fault_of_ours_is_logged_with_its_traceback(monkeypatch, caplog):
    monkeypatch.setattr("tokenrail.runner.packed.runner.PlainAttention", None)
    llm = LLM(tiny_model(vocab_size=512), tokenizer=BYTES)
    assert isinstance(llm._engine.runner, PaddedRunner) and errors_in(caplog) == [TypeError]


def test_a_model_that_refuses_packed_inputs_is_no_fault(caplog):
    def refuse(_, __, options):
        if not isinstance(options.get("logits_to_keep", 0), int):
            raise TypeError("no tensors here")

    model = tiny_model(vocab_size=512)
    model.register_forward_pre_hook(refuse, with_kwargs=True)
    with caplog.at_level(logging.INFO, "tokenrail"):
        llm = LLM(model, tokenizer=BYTES)
    assert isinstance(llm._engine.runner, PaddedRunner) and not errors_in(caplog)
    assert "its own code raised TypeError: no tensors here" in caplog.text


def test_a_lack_of_memory_is_raised(monkeypatch):
    def run_out(*_):
        raise MemoryError

    monkeypatch.setattr("tokenrail.runner.packed.runner.PlainAttention", run_out)
    with pytest.raises(MemoryError):
        LLM(tiny_model(vocab_size=512), tokenizer=BYTES)
