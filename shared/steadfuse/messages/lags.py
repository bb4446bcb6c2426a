"""The payload with which `preprocess` announces late data."""

from pydantic import Field, NonNegativeInt

from steadfuse.messages.codec import MsgpackPayload
from steadfuse.timestamps import SECOND_US

REPORT_INTERVAL_US = SECOND_US
REPORT_TTL_US = 3 * REPORT_INTERVAL_US


class LagReport(MsgpackPayload):
    """While an asset's data is late: how long its ticks may wait, and each late sensor's lag, in µs. Valid for 3 s."""

    wait_us: int = Field(ge=0, le=86400 * SECOND_US)
    lags_us: dict[str, NonNegativeInt]
