"""The `cpu` back end: numba kernels, compiled on first use and cached on disk.

They take raw addresses, so each Python wrapper makes sure of dtypes and layout first.
"""
