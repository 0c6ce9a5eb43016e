"""Replies that mix free text with structured parts: structural tags, and the arguments of tools."""
