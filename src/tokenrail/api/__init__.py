"""`LLM` and `generate`."""
