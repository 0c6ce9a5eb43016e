"""The type of a field whose value is copied from the source."""

from typing import TYPE_CHECKING, Any, TypeAlias

from tokenrail.convert.keywords import QUOTE_KEYWORD

if TYPE_CHECKING:
    # A field of this type takes and holds a plain `str`.
    Quote: TypeAlias = str
else:

    class Quote(str):
        """Text that the model can only copy: from the text of `extract`, or else from the last user
        message or the raw prompt. It starts and ends where a reader sees a boundary, and is never
        empty. It may have one space for any white space, and a whole word for a hyphenated one.
        """

        __slots__ = ()

        @classmethod
        def __get_pydantic_core_schema__(cls, *_: Any) -> Any:
            from pydantic_core import core_schema

            return core_schema.str_schema()

        @classmethod
        def __get_pydantic_json_schema__(cls, schema: Any, handler: Any) -> dict[str, Any]:
            return {**handler(schema), QUOTE_KEYWORD: True}
