"""Plugin discovery, and the loaders that use it."""
