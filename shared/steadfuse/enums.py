"""The enums that appear in results and on topics. A member's position is its numeric code."""

from enum import IntEnum, StrEnum, auto


class CodedEnum(StrEnum):
    @property
    def code(self) -> int:
        return type(self)._member_names_.index(self.name)


class Fault(CodedEnum):
    OK = auto()
    BIAS = auto()
    GAIN = auto()
    STUCK = auto()
    IMPULSE = auto()
    NOISE = auto()
    DROPOUT = auto()
    INVALID = auto()


class Mode(CodedEnum):
    NOMINAL = auto()
    DEGRADED = auto()
    SAFE = auto()


class Quality(CodedEnum):
    GOOD = auto()
    UNCERTAIN = auto()
    BAD = auto()


class AlarmState(CodedEnum):
    """An alarm's state after ISA-18.2. `learning` follows the replacement of a sensor."""

    NORMAL = auto()
    UNACKNOWLEDGED = auto()
    ACKNOWLEDGED = auto()
    SHELVED = auto()
    OUT_OF_SERVICE = auto()
    LEARNING = auto()
    RETURNED_UNACKNOWLEDGED = auto()


class Ne107Status(CodedEnum):
    """A device's state after NAMUR NE 107, from the least urgent to the most."""

    NORMAL = auto()
    MAINTENANCE_REQUIRED = auto()
    OUT_OF_SPECIFICATION = auto()
    FUNCTION_CHECK = auto()
    FAILURE = auto()


class OpcUaStatus(IntEnum):
    """The OPC UA status codes that a validated value can have, under their standard names."""

    Good = 0
    UncertainSubstituteValue = 0x40910000
    UncertainInitialValue = 0x40920000
    UncertainSensorNotAccurate = 0x40930000
    BadNoCommunication = 0x80310000
    BadSensorFailure = 0x808C0000
    BadOutOfService = 0x808D0000


class AutoManualMode(CodedEnum):
    MANUAL = auto()
    AUTOMATIC = auto()


class FeedbackSource(CodedEnum):
    """The source of a controller's feedback. From `too_vague` on there is none, and the controller falls back."""

    MEASURED = auto()
    REBUILT = auto()
    TOO_VAGUE = auto()
    TIMED_OUT = auto()
    OUT_OF_RANGE = auto()
    NO_DATA = auto()


FEEDBACK_SOURCES = tuple(FeedbackSource)
FAULTS = tuple(Fault)
MODES = tuple(Mode)
# The network classifies these. The other two follow from the samples' ages and validity.
LEARNED_FAULTS = FAULTS[: Fault.DROPOUT.code]


class FlagReason(CodedEnum):
    """The detector's rule that supports a flag. Each member's position is its numeric code."""

    NONE = auto()  # the sensor is not flagged
    NETWORK = auto()  # the network's fault score is over its threshold
    CUSUM = auto()  # a bias or gain score has stayed just under its threshold for long
    GAIN_TEST = auto()  # the likelihood-ratio test has confirmed a small gain error
    OUTLIER = auto()  # a single sample lies far from its prediction
    HYSTERESIS = auto()  # no rule fires now, but the sensor has not been healthy for long enough to clear
    TIMEOUT = auto()  # no sample arrived within the dropout timeout
    INVALID_SAMPLE = auto()  # the last sample was not a valid reading


FLAG_REASONS = tuple(FlagReason)
