"""Extract a record from a text, as an instance of a pydantic class."""

import datetime
from typing import Literal

from pydantic import BaseModel, Field

import tokenrail


class Employee(BaseModel):
    full_name: tokenrail.Quote
    age_in_years: int = Field(ge=0, le=120)
    occupation: Literal["engineer", "nurse", "teacher", "driver"]
    start_date: datetime.date


TEXT = "Lea Roth, 67, has worked as an engineer in Kyoto since 2014-10-28."

llm = tokenrail.LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
(output,) = llm.extract(TEXT, Employee)
print(repr(output.value))
for pointer, report in output.fields.items():
    print(f"{pointer}: confidence {report.confidence:.2f}, span {report.span}")
