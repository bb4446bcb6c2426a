"""Control loops for tests."""

from steadfuse.config.controller import ControllerConfig
from steadfuse.config.loader import load_config
from steadfuse_edge.control.parameters import ControllerParameters
from steadfuse_services.demo.tour import DEMO_CONFIG_FILE

PUMP_CONTROLLER = load_config(DEMO_CONFIG_FILE).controller.model_dump(exclude_unset=True)
# Each set of gains is stable alone. Switching about every 0.5 s excites a growing oscillation.
SWITCHING_UNSTABLE_GAINS = {
    "nominal": {"kp": 2.5, "ki": 18},
    "degraded": {"kp": 0.2, "ki": 2},
    "safe": {"kp": 0.2, "ki": 2},
}


def make_controller_parameters(period=0.1, **changes):
    """Return the demo's controller parameters for `period` in seconds, with `changes` to its config."""
    return ControllerParameters(ControllerConfig.model_validate(PUMP_CONTROLLER | changes), period)
