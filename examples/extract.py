"""Extract a record from a text, as an instance of a pydantic class."""

import datetime
from typing import Literal

from pydantic import BaseModel, Field

import tokenrail


class Employee(BaseModel):
    full_name: str = Field(max_length=40)
    age_in_years: int = Field(ge=0, le=120)
    occupation: Literal["engineer", "nurse", "teacher", "driver"]
    start_date: datetime.date


PROMPT = (
    "Extract full_name, age_in_years, occupation, start_date from this text as JSON.\n\n"
    "Lea Roth, 67, has worked as an engineer in Kyoto since 2014-10-28."
)

employee = tokenrail.generate(
    "HuggingFaceTB/SmolLM2-135M-Instruct", PROMPT, Employee, temperature=0
)
print(repr(employee))
