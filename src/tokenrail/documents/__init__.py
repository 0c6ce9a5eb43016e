"""The text of a file as people have it: text, Markdown, HTML, PDF or Word."""

from tokenrail.documents.reading import read_document

__all__ = ["read_document"]
