"""Strings that are copied from a source text: where they may be cut, and how they may be spelt."""

from tokenrail.grammar.quotes.source import Source

__all__ = ["Source"]
