"""The forward pass and the KV cache."""
