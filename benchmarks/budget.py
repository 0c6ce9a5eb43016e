"""How often a model with random weights finishes a real schema within a tight budget."""

import argparse
import collections
import json
import tempfile

import jsonschema
import transformers

import tokenrail
from benchmarks.data import SHARED, read_cases
from benchmarks.report import print_table

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SLACK = 16


def is_valid(text: str, schema: object) -> bool:
    try:
        return jsonschema.validators.validator_for(schema)(schema).is_valid(json.loads(text))
    except ValueError:
        return False


def verdict(llm: tokenrail.LLM, case: dict, seed: int) -> str:
    budget = min(len(llm.tokenizer.encode(text)) for text in case["accept"]) + SLACK
    try:
        (result,) = llm.generate("x", constraint=case["constraint"], max_tokens=budget, seed=seed)
    except tokenrail.ConstraintError:
        return "does not compile"
    except tokenrail.RequestError:
        return "refused as too long"
    if not result.outputs[0].valid:
        return "invalid, and says so"
    if is_valid(result.outputs[0].text, case["constraint"]):
        return "valid"
    print(f"jsonschema rejects {result.outputs[0].text!r} for {case['id']}")
    return "wrongly called valid"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=1, help="take one schema in this many")
    cases = read_cases(SHARED / "data" / "maskbench-sample.jsonl.gz")[:: parser.parse_args().every]
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    config = transformers.LlamaConfig(vocab_size=49152, max_position_embeddings=32768, **sizes)
    transformers.set_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        llm = tokenrail.LLM(folder, tokenizer=TOKENIZER, speculative=False)
    counts = collections.Counter(
        verdict(llm, case, seed) for seed, case in enumerate(cases) if case["accept"]
    )
    print_table(["Output", "Schemas"], counts.most_common())


if __name__ == "__main__":
    main()
