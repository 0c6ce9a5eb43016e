"""Everything that needs a GPU, on random weights and with no network."""
