"""pydantic models whose failures are tokenrail's errors."""

from typing import Any, ClassVar

import pydantic

from tokenrail.errors import ConfigError, TokenrailError, unknown_name


class Settings(pydantic.BaseModel):
    """Frozen, checked settings. A wrong one raises `error_type`, which calls it a `noun`."""

    model_config = pydantic.ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=()
    )
    error_type: ClassVar[type[TokenrailError]] = ConfigError
    noun: ClassVar[str] = "setting"

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except pydantic.ValidationError as failure:
            error = failure.errors()[0]
            name = error["loc"][0] if error["loc"] else ""
            if error["type"] == "extra_forbidden":
                message = unknown_name(self.noun, name, type(self).model_fields)
            elif error["type"] == "missing":
                message = f"The {self.noun} {name} is missing. Give it."
            else:
                reason = (
                    error["msg"].removeprefix("Value error, ").replace("Input should", "It should")
                )
                message = (
                    f"{name}={values.get(str(name))!r:.100} cannot be used. {reason}."
                    if name
                    else reason
                )
            raise self.error_type(message) from None
