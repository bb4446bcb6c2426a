"""`[prognosis]`: the life model, and the definition of a cycle."""

from typing import Annotated, Literal, Self

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, field_validator, model_validator

from steadfuse.config.servers import ConfigPath
from steadfuse.validation import StrictModel

Seconds = Annotated[float, Field(gt=0, le=366 * 86400, strict=True)]


class RunningCondition(StrictModel):
    """The machine is running while `sensor` reads more than `above`."""

    sensor: str
    above: float = 0.5  # suits a run signal of 0 and 1


class PrognosisConfig(StrictModel):
    model: ConfigPath | None = None  # not needed by `prognosis cycles`, which runs before a model exists
    cycle: Seconds | Literal["run"]  # of running time; or one run from start to stop
    running: RunningCondition | None = None  # If None, the machine is running while any sensor sends samples.
    shortest: Seconds | None = None  # the minimum duration of a stop or a run; by default 10 ticks
    output: str | None = Field(default=None, min_length=1)  # the controller's output, as recordings name it

    @field_validator("cycle", mode="wrap")
    @classmethod
    def _merge_cycle_errors(cls, cycle: object, validate: ValidatorFunctionWrapHandler) -> object:
        try:
            return validate(cycle)
        except ValidationError as error:
            raise ValueError(f'give a number of seconds, up to a year, or "run"; not {cycle!r}') from error

    @model_validator(mode="after")
    def _check_run_options(self) -> Self:
        if self.cycle == "run" and self.running is None:
            raise ValueError('cycle = "run" needs `running`, such as { sensor = "speed", above = 100 }')
        if self.cycle != "run" and self.shortest:
            raise ValueError('`shortest` is only for cycle = "run"')
        return self
