"""From logits to tokens and logprobs, for rows that each have their own options."""
