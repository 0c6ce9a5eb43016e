"""What a model is told where no mask holds it to its constraint."""

import json
from typing import Any

from tokenrail.models.remote.schemas import standard_schema
from tokenrail.types.constraints import Choice, Constraint, JsonSchema, Regex
from tokenrail.types.results import Output

# Of a bad answer and of its fault, no more than this is shown, so that the context holds them.
_SHOWN_CHARACTERS = 2000


def instruction(constraint: Constraint) -> str:
    """The constraint in words."""
    if isinstance(constraint, JsonSchema):
        schema = json.dumps(standard_schema(constraint), ensure_ascii=False)
        quotes = " Copy quoted values exactly from the text." if constraint.has_quotes else ""
        return f"Answer with JSON alone. It must obey this JSON Schema: {schema}{quotes}"
    if isinstance(constraint, Choice):
        return "Answer with exactly one of these lines:\n" + "\n".join(constraint.values)
    if isinstance(constraint, Regex):
        return f"Your whole answer must match this regular expression: {constraint.pattern}"
    return f"Your whole answer must follow this grammar:\n{getattr(constraint, 'source', '')}"


def correction(output: Output[Any], constraint: Constraint | None) -> list[dict[str, str]]:
    """Two more messages: a bad answer, and what was wrong with it."""
    calls = [f"{call.name}({json.dumps(call.arguments)})" for call in output.tool_calls]
    answer = "\n".join([output.text, *calls]).strip()[:_SHOWN_CHARACTERS] or "(nothing)"
    fault = "it was too long" if output.finish_reason == "length" else output.error or ""
    request = f"That answer is not valid: {fault[:_SHOWN_CHARACTERS]}. Answer again."
    if constraint:
        request += f"\n\n{instruction(constraint)}"
    return [{"role": "assistant", "content": answer}, {"role": "user", "content": request}]
