"""`extract` reads each document once, however many questions it asks about it."""

import random

import pydantic
import pytest

from tests.engine.driving import count_reads
from tests.support import EXTRACTION, save_checkpoint, tiny_model
from tokenrail import LLM, Quote

WORDS = [word for case in EXTRACTION for word in case["messages"][-1]["content"].split()]


class Letter(pydantic.BaseModel):
    sender: Quote | None = pydantic.Field(None, description="Who wrote it")
    city: Quote | None = pydantic.Field(None, description="Where they live")
    company: Quote | None = pydantic.Field(None, description="Where they work")
    pages: int | None = None


def documents(count, words):
    return [" ".join(random.Random(seed).choices(WORDS, k=words)) for seed in range(count)]


@pytest.mark.parametrize(("count", "words"), [(32, 500), (8, 3000)])
@pytest.mark.parametrize("given", ["by name", "loaded"])
def test_the_model_reads_little_more_than_the_documents(given, count, words, tokenizer, tmp_path):
    model = tiny_model(num_hidden_layers=1, max_position_embeddings=8192)
    if given == "loaded":
        llm = LLM(model, tokenizer=tokenizer)
    else:
        llm = LLM(save_checkpoint(model, tmp_path))
    texts, reads = documents(count, words), count_reads(llm)
    # Random weights never end a value, so they get the tokens that such a record needs.
    outputs = llm.extract(texts, Letter, max_tokens=32)
    assert all(output.valid for output in outputs)
    assert 1 <= sum(reads) / sum(len(tokenizer.encode(text)) for text in texts) <= 1.2
