"""Every internal name that the tests of released formats use. A refactoring updates this module and no other here."""

import ast
from pathlib import Path

import numpy as np
from click.testing import CliRunner

import steadfuse_services
from steadfuse import enums
from steadfuse.config.root import Config
from steadfuse_edge.preprocess.tick_scheduler import BlockError
from steadfuse_edge.prognosis.model import PrognosisModel
from steadfuse_services.cli import main
from steadfuse_services.dashboard.event_log import EventLog
from steadfuse_services.launcher import server_binaries
from steadfuse_services.recording.parquet_store import ParquetStore
from steadfuse_services.service_registry import create_service
from steadfuse_services.storage.state_paths import get_state_path
from steadfuse_services.trainer.data_sampling import RecordingSampler
from steadfuse_services.trainer.model_registry import ModelRegistry
from tests.support.service_harness import ServiceHarness

ENUMS = {
    "fault": enums.Fault,
    "mode": enums.Mode,
    "quality": enums.Quality,
    "state": enums.AlarmState,
    "ne107": enums.Ne107Status,
    "station": enums.AutoManualMode,
    "basis": enums.FeedbackSource,
}


def run_command(*arguments):
    """Run the command line in this process, and return its output."""
    result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def find_servers():
    """Return the executables of Mosquitto and Redis."""
    return server_binaries.find_program(server_binaries.MOSQUITTO), server_binaries.find_program(server_binaries.REDIS)


def create_key_directories(keys_directory):
    run_command("stack", "--keys", keys_directory, "folders")


def load_prognosis_model(directory):
    return PrognosisModel.load(directory)


def get_enum_codes(field_name):
    return {member.value: member.code for member in ENUMS[field_name]}


def get_opcua_codes():
    return {member.name: member.value for member in enums.OpcUaStatus}


def find_error_kinds():
    """Return a superset of the values of the `kind` label: the services' string literals, and the computed values."""
    trees = (ast.parse(path.read_bytes()) for path in Path(steadfuse_services.__file__).parent.rglob("*.py"))
    literals = {node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    return literals | {f"{error.name.lower()} block" for error in BlockError}


def load_network_weights(model):
    """Load the weights into torch, as `retrain` and `explain` do, and return the network's arrays."""
    from steadfuse_cloud.explanation.probe import NetworkProbe

    return [tensor.numpy() for tensor in NetworkProbe(model).network.state_dict().values()]


def read_archive_segments(model):
    from steadfuse_cloud.retraining.archive import read_archive_segments

    return [
        {
            "signals": segment.signals,
            "ticks": segment.ticks,
            "generation": segment.generation,
            "is_held_out": segment.is_held_out,
            "is_marked": segment.is_new_normal,
        }
        for segment in read_archive_segments(model)
    ]


def compute_gate_limits(model, current_score, worst_sensor_index):
    """Return the gate's limits on the original data, where `model` has `current_score` in every measure."""
    from steadfuse_cloud.retraining.gate import GateMetrics, _compare_metrics

    errors = np.full(len(model.description.sensors), current_score)
    current = GateMetrics(errors, *[current_score] * 4)
    candidate = current._replace(reconstruction_errors=errors + (np.arange(len(errors)) == worst_sensor_index))
    return [check.limit for check in _compare_metrics(model, "original", current, candidate)]


def get_state_directories(state_directory, clock):
    config = Config(state=state_directory, clock=clock)
    return [get_state_path(config, name) for name in ("queue", "inbox", "drafts", "recordings", "store", "models")]


def read_logbook_secret(path):
    event_log = EventLog(path, max_bytes=1e9)
    event_log.close()
    return event_log.secret


def read_training_recording(state_directory, asset, model):
    """Return what the trainer reads of an asset's recordings."""
    sampler = RecordingSampler(ParquetStore(Config(state=state_directory)), asset, model.description)
    return sampler.read_chunks(sampler.choose_chunks(window_us=10**15, normal_ranges=(), max_count=10))


def read_store(state_directory, model):
    """Open the trainer's registry, and return the state that is not published."""
    registry = ModelRegistry(Config(state=state_directory), model, now_us=0)
    outcome = registry.take_outcome()
    return {
        "round_count": registry.state.run_count,
        "requested_by": registry.state.pending_request.requested_by,
        "accepted_sensors": registry.state.pending_request.accepted_sensors,
        "outcome_model_id": outcome.model_id,
        "outcome_parent_id": outcome.result.parent,
    }


class Services:
    """Services in this process, on a simulated clock, which exchange encoded messages as on a broker."""

    def __init__(self, names, **config):
        self._harness = ServiceHarness((), **config)
        for name in names:
            self._harness.services[name] = create_service(name, self._harness.context)
            self._harness.publish_messages(self._harness.services[name].get_retained_messages())

    def advance_clock(self, duration_s):
        self._harness.advance_time(duration_s)

    def get_payloads(self, topic):
        return [payload for name, payload in self._harness.published if name == topic]

    def get_error_counts(self):
        return dict(self._harness.context.error_log.error_counts)
