"""tokenrail's own keywords of JSON Schema."""

QUOTE_KEYWORD = "x-quote"
# It counts only in a schema that was made from a Python type, and is not for users to write.
TYPE_KEYWORD = "x-pydantic"
