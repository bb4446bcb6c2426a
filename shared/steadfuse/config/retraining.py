"""`[retraining]`: what is recorded in the cloud tier, and how its models reach the edge."""

from pydantic import Field

from steadfuse.validation import StrictModel

DEFAULT_TUNING_MINUTES = 2.0


class RetrainingConfig(StrictModel):
    every_days: float = Field(default=7, ge=0, le=3660)  # between retraining runs; 0 is on request only
    assets: tuple[str, ...] = ()  # that are recorded; by default all
    tuning_minutes: float = Field(default=DEFAULT_TUNING_MINUTES, ge=0, le=30)  # as `retrain --minutes`
    elsewhere: bool = False  # `run` omits the recorder and the trainer, which run on another host.
    always_ask: bool = False  # An operator approves each new model, as with a controller.
    queue_megabytes: float = Field(default=1000, ge=1, le=1e6)  # on the edge, while the cloud tier is unreachable
    keep_days: int = Field(default=400, ge=1, le=36600)
    keep_gigabytes: float = Field(default=20, gt=0, le=1e6)
