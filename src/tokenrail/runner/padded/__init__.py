"""The runner that pads sequences to one length, for any causal model of transformers."""
