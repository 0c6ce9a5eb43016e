"""The runners that pack many sequences into one row of a model's stock layers."""
