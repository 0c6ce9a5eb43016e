"""Structural tags, in the format of xgrammar."""
