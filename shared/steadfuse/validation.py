"""The base model for all external input, and the formatting of its errors."""

from pydantic import BaseModel, ConfigDict, ValidationError


class StrictModel(BaseModel):
    """A frozen model that rejects unknown keys, NaN and infinity."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def format_first_error(error: ValidationError) -> str:
    first_error = error.errors()[0]
    location = ".".join(str(part) for part in first_error["loc"])
    reason = first_error["msg"].removeprefix("Value error, ")
    return f"{location}: {reason}" if location else reason
