"""Maps service names to classes. Each class is imported only by the process that runs it."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from steadfuse.config.root import Config
    from steadfuse_services.runtime.service import Service, ServiceContext

EDGE_SERVICES = ("gateway", "preprocess", "fusion", "monitor")
SERVICE_CLASSES = {
    "simulator": "steadfuse_services.live.simulator:SimulatorService",
    "gateway": "steadfuse_services.live.gateway:GatewayService",
    "preprocess": "steadfuse_services.live.preprocess:PreprocessService",
    "fusion": "steadfuse_services.live.fusion:FusionService",
    "monitor": "steadfuse_services.live.monitor:MonitorService",
    "controller": "steadfuse_services.live.controller:ControllerService",
    "dashboard": "steadfuse_services.dashboard.state:DashboardState",
    "prognosis": "steadfuse_services.live.prognosis:PrognosisService",
    "courier": "steadfuse_services.recording.uploader:UploaderService",
    "recorder": "steadfuse_services.recording.recorder:RecorderService",
    "trainer": "steadfuse_services.trainer.service:TrainerService",
}
SERVICE_NAMES = tuple(SERVICE_CLASSES)


def get_asset_services(config: "Config") -> tuple[str, ...]:
    """Return the names of the services that run for every asset of `config`."""
    optional_services = {"controller": config.controller, "prognosis": config.has_life_model}
    return (*EDGE_SERVICES, *(name for name, is_configured in optional_services.items() if is_configured))


def load_service_class(name: str) -> "type[Service]":
    return resolve_name(SERVICE_CLASSES[name])


def create_service(name: str, context: "ServiceContext") -> "Service":
    """Create the service `name`. If retraining is configured, fusion runs inside a `RolloutService`."""
    if name == "fusion" and context.config.retraining:
        from steadfuse_services.rollout.service import RolloutService

        return RolloutService(context)
    return load_service_class(name)(context)
