"""The ids of tool calls."""

# The forms of a call's id that templates ask for: OpenAI's, Mistral's, and Kimi's.
ID_FORMS = ("call_{hex}", "{nine}", "functions.{name}:{index}")


def call_id(form: str, name: str, index: int, digits: str) -> str:
    """A call's id in one of `ID_FORMS`, made from 24 hexadecimal `digits`."""
    return form.format(hex=digits, nine=digits[:9], name=name, index=index)
