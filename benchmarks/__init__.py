"""Benchmarks beside the peers. Run each from the repository root: `python -m benchmarks.NAME`."""
