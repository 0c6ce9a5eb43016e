"""Lark's notation, with what llguidance and xgrammar add to it."""

from tokenrail.grammar.cfg.lark.meaning import parse

__all__ = ["parse"]
