"""What follows from the config's `clock`: the host's clock for a live plant, or the timestamps of played data."""

from dataclasses import dataclass

from steadfuse.config.root import Config


@dataclass(frozen=True)
class ClockPolicy:
    """Code tests the field that names its reason, and never the clock itself."""

    # Timestamps are comparable with the host's time: they are checked and corrected against it, follow its steps, and
    # give a latency. Otherwise the newest timestamp is the current time.
    uses_host_time: bool
    # Timeouts and warm-up run on the host's clock. Otherwise a service waits for its input for any length of time.
    has_timers: bool
    # Services restore and save the plant's state: Redis, the state directory and retained alarms. Played data must
    # neither start from that state nor overwrite it.
    keeps_state: bool
    # Persistent broker sessions queue commands, operator actions and events for a service that is down.
    uses_sessions: bool
    # An overloaded service drops or pauses input to stay current. Otherwise all input is processed, however late.
    sheds_load: bool
    # A controller may send commands. With played data, old samples would move a real actuator.
    allows_control: bool


WALL_CLOCK = ClockPolicy(
    uses_host_time=True, has_timers=True, keeps_state=True, uses_sessions=True, sheds_load=True, allows_control=True
)
DATA_CLOCK = ClockPolicy(
    uses_host_time=False,
    has_timers=False,
    keeps_state=False,
    uses_sessions=False,
    sheds_load=False,
    allows_control=False,
)


def get_clock_policy(config: Config) -> ClockPolicy:
    return DATA_CLOCK if config.clock == "data" else WALL_CLOCK
