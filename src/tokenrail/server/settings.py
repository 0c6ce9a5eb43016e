"""What the operator decides."""

from typing import Literal

from pydantic import Field

from tokenrail.types.validation import Settings


class ServerSettings(Settings):
    """The server's name for its model, its key and its limits."""

    served_model_name: str
    api_key: str | None = Field(default=None, min_length=1)
    logprobs_mode: Literal["raw", "constrained"] = "raw"
    allow_chat_template: bool = False
    max_body_bytes: int = Field(default=4 << 20, ge=1)
    max_n: int = Field(default=128, ge=1)
    max_prompts: int = Field(default=1024, ge=1)
    # Samples that wait for a place in the batch.
    max_queue: int = Field(default=4096, ge=1)
    # The responses that are kept for `previous_response_id` and references to items.
    max_stored_bytes: int = Field(default=256 << 20, ge=0)
    stored_seconds: float = Field(default=3600, gt=0, le=1e9)
