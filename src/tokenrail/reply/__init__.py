"""One description of a reply, which gives both its grammar and its splitter."""

from tokenrail.reply.description import Reply
from tokenrail.reply.grammar import recognizer_of_reply

__all__ = ["Reply", "recognizer_of_reply"]
