import pydantic

import tokenrail


class Booking(pydantic.BaseModel):
    city: tokenrail.Quote | None = pydantic.Field(None, description="Name of the city")
    seats: int | None = None
