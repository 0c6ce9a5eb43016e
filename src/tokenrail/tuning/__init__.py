"""`tune`: train a LoRA adapter on a caller's examples, under the masks that `extract` uses."""
