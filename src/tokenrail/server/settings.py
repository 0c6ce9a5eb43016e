"""What the operator decides."""

from typing import Literal

from pydantic import Field

from tokenrail.types.validation import Settings


class ServerSettings(Settings):
    served_model_name: str
    api_key: str | None = Field(None, min_length=1)
    logprobs_mode: Literal["raw", "constrained"] = "raw"
    allow_chat_template: bool = False
    max_body_bytes: int = Field(4 << 20, ge=1)
    max_n: int = Field(128, ge=1)
    max_prompts: int = Field(1024, ge=1)
    # Samples that wait for a place in the batch.
    max_queue: int = Field(4096, ge=1)
