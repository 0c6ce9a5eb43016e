"""What tasks make of a caller's arguments."""

from collections.abc import Iterable, Mapping
from typing import Any

from tokenrail.errors import RequestError


def listed(given: Any, name: str) -> list[Any]:
    """One item or many, as a list. An array or a table's column serves as a list does."""
    # Going over a table gives its columns or their names, and not its rows.
    if hasattr(given, "column_names") or hasattr(type(given), "columns"):
        raise RequestError(
            f"{name} is a whole table ({type(given).__name__}). Give one of its columns, such as "
            'table["text"].'
        )
    for method in ("tolist", "to_pylist"):
        if hasattr(given, method):
            given = getattr(given, method)()
    is_many = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    return list(given) if is_many else [given]


def without_thinking(template_options: Any) -> Any:
    """Turn reasoning off, unless the options speak of it. What is no mapping is refused later."""
    if not isinstance(template_options, Mapping | None):
        return template_options
    return {"enable_thinking": False, **(template_options or {})}
