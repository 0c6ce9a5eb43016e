"""The runner on tokenrail's own CPU kernels."""
