"""Operator actions interleaved with crashes, restarts, and lost or stale storage."""

import json
from functools import cache

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from steadfuse import topics
from steadfuse.config.root import Config
from steadfuse.messages.samples import Status
from steadfuse.timestamps import SECOND_US, to_datetime
from steadfuse_services.demo.tour import DEMO_MODEL_DIRECTORY
from steadfuse_services.runtime.actions import replicator
from steadfuse_services.runtime.error_log import ErrorLog
from steadfuse_services.runtime.service import ServiceContext
from steadfuse_services.service_registry import load_service_class
from tests.support.control_loops import PUMP_CONTROLLER
from tests.support.fake_stores import FakeBroker, FakeConnection, FakeFiles, FakeRedis, FakeStore
from tests.support.service_harness import START_US, PumpHarness

FALLBACK = -0.5
PERIOD_US = SECOND_US // 10
ROLES = ("controller", "monitor")
# Each protective action, with the action that ends it.
OPPOSITES = {"manual": "automatic", "interlock": "release", "out_of_service": "in_service", "shelve": "unshelve"}
SENSORS = {"out_of_service": "pressure", "in_service": "pressure", "shelve": "current", "unshelve": "current"}

# Of the broker and of Redis, on top of the state directory.
TOTAL_LOSSES = [
    ("roll back", "empty"),
    ("roll back", "damage"),
    ("roll back", "down"),
    ("empty", "roll back"),
    ("empty", "damage"),
    ("empty", "down"),
]


@cache
def get_model_and_status():
    harness = PumpHarness()
    harness.run_pump(4)
    return harness.context.model, harness.get_last_json("status")


class ServiceProcess:
    """One process of a service, wired as the runner wires it."""

    def __init__(self, site, role):
        self.site = site
        context = ServiceContext(site.config, ErrorLog())
        vars(context)["model"] = get_model_and_status()[0]
        self.service = load_service_class(role)(context)
        self.connection = FakeConnection(site.broker, role)
        self.store = FakeStore(site.redis)
        self.files = FakeFiles(site.disk, role)
        self.replicator = replicator.Replicator(self.service.actions, role, self.connection, self.files, self.store)
        self.is_redis_read = False

    def run_iteration(self, has_flush):
        """Return what the service publishes on its main connection."""
        now_us = self.site.now_us
        if not self.is_redis_read and self.site.redis.condition != "down":
            self.is_redis_read = True
            self.service.restore_state(dict(self.site.redis.records), now_us)
            self.replicator.read_redis(dict(self.site.redis.records), now_us)
        self.replicator.poll(0, lambda: now_us)
        messages = []
        if self.service.role == "controller":
            status = Status(get_model_and_status()[1] | {"time": to_datetime(now_us).isoformat()})
            self.service.handle_message(topics.STATUS.create_message(status, "pump"), now_us)
            messages = self.service.step(now_us)
        if self.is_redis_read:
            self.store.save(self.service.collect_unsaved_state(now_us, is_forced=True))
        if has_flush:
            self.store.flush()
            self.files.flush()
        return messages


class OperatorActions(RuleBasedStateMachine):
    """Every combination of losses occurs, except those that look exactly like a first start or an earlier crash."""

    @initialize(start=st.sampled_from(["automatic", "manual"]))
    def start_site(self, start):
        controller = PUMP_CONTROLLER | {"start": start, "setpoint": 1, "fallback": FALLBACK}
        self.config = Config.model_validate(
            {"model": DEMO_MODEL_DIRECTORY, "assets": ["pump"], "controller": controller}
        )
        self.broker = FakeBroker()
        self.redis = FakeRedis()
        self.disk = {}
        self.now_us = START_US
        self.actions = []  # in the order sent; each one's note is its index
        self.uncertain_notes = set()  # of the actions that a broker lost, or replayed from a snapshot
        self.processes = {}
        self.recover()

    @rule(
        actions=st.lists(st.sampled_from([*OPPOSITES, *OPPOSITES.values()]), min_size=1, max_size=3),
        has_id=st.booleans(),
        iteration_count=st.integers(0, 3),
    )
    def send_actions(self, actions, has_id, iteration_count):
        for action in actions:
            note = f"#{len(self.actions)}#"
            payload = {"action": action, "sensor": SENSORS.get(action), "note": note, "id": note if has_id else None}
            self.actions.append(action)
            self.broker.publish_action("steadfuse/pump/operator", json.dumps(payload).encode())
            if self.broker.sessions.keys() != {*ROLES}:
                self.uncertain_notes.add(note)
        self.run_iterations(iteration_count, has_flush=True)

    @rule(iteration_count=st.integers(1, 4), has_flush=st.booleans())
    def run_iterations(self, iteration_count, has_flush):
        for _ in range(iteration_count):
            self.now_us += PERIOD_US
            for process in self.processes.values():
                for message in process.run_iteration(has_flush):
                    if message.topic is topics.COMMAND:
                        self.check_command(message.payload)

    @rule(
        role=st.sampled_from(ROLES),
        failure=st.sampled_from(["crash", "crash before ack", "stop"]),
        absence_s=st.sampled_from([None, 1, 300]),
    )
    def end_process(self, role, failure, absence_s):
        """With no `absence_s`, the process stays away."""
        if failure == "crash before ack" and role in self.processes:
            self.processes[role].connection.drops_acknowledgements = True
            self.run_iterations(2, has_flush=True)
        if (process := self.processes.pop(role, None)) and failure == "stop":
            process.replicator.close(lambda: self.now_us)
            process.store.flush()
        if absence_s is not None:
            self.now_us += absence_s * SECOND_US
            self.processes[role] = ServiceProcess(self, role)
            self.run_iterations(3, has_flush=True)

    @rule(condition=st.sampled_from(["up", "down", "full"]))
    def set_redis_condition(self, condition):
        self.redis.condition = condition

    @rule(failure=st.sampled_from(["empty", "damage", "roll back"]))
    def lose_redis_records(self, failure):
        records_by_failure = {
            "empty": {},
            "damage": dict.fromkeys(self.redis.records, b"\0"),
            "roll back": self.redis_snapshot,
        }
        self.redis.records = dict(records_by_failure[failure])

    @precondition(lambda self: self.lost_store != "broker")
    @rule(is_damaged=st.booleans())
    def lose_files(self, is_damaged):
        self.lost_store = "files"
        for path in list(self.disk):
            self.disk[path] = b"\0"
            if not is_damaged:
                del self.disk[path]

    @rule()
    def take_snapshots(self):
        self.broker.take_snapshot()
        self.redis_snapshot = dict(self.redis.records)

    @precondition(lambda self: self.lost_store != "files")
    @rule(from_snapshot=st.booleans())
    def restart_broker(self, from_snapshot):
        self.lost_store = "broker"
        sessions = [*self.broker.sessions.values(), *self.broker.snapshot[0].values()]
        self.uncertain_notes |= {
            json.loads(message.payload)["note"] for session in sessions for message in session.queue
        }
        self.broker.restart(from_snapshot)

    @precondition(lambda self: self.lost_store is None)
    @rule(action=st.sampled_from(["manual", "interlock"]), losses=st.sampled_from(TOTAL_LOSSES))
    def lose_every_current_replica(self, action, losses):
        """The controller can then only notice the loss."""
        broker_loss, redis_loss = losses
        self.send_actions([OPPOSITES[action]], has_id=False, iteration_count=0)
        self.recover()
        self.send_actions([action], has_id=False, iteration_count=3)
        self.end_process("controller", "crash", absence_s=None)
        del self.disk["controller/pump"]
        self.restart_broker(from_snapshot=broker_loss == "roll back")
        if redis_loss == "down":
            self.set_redis_condition("down")
        else:
            self.lose_redis_records(redis_loss)
        self.end_process("controller", "crash", absence_s=1)
        self.recover()

    @rule()
    def recover(self):
        """Restart everything with working stores, and check the log and the alarms."""
        self.redis.condition = "up"
        self.processes = {role: ServiceProcess(self, role) for role in ROLES}
        self.run_iterations(6, has_flush=True)
        while any(session.queue for session in self.broker.sessions.values()):
            self.run_iterations(1, has_flush=True)
        self.lost_store = None
        self.take_snapshots()
        for index in range(len(self.actions)):
            if f"#{index}#" not in self.uncertain_notes:
                assert len({event.id for event in self.get_events(index)}) == 1
        alarms = self.processes["monitor"].service.alarms.annunciators["pump"].sensor_alarms
        assert alarms["pressure"].alarm.state == "out_of_service" or not self.is_in_force("out_of_service")
        assert alarms["current"].alarm.state == "shelved" or not self.is_in_force("shelve")

    def teardown(self):
        if hasattr(self, "config"):
            self.recover()

    def check_command(self, command):
        assert not self.is_in_force("manual")
        assert command.value == FALLBACK or not self.is_in_force("interlock")

    def get_events(self, index):
        return [event for event in self.broker.events if f"#{index}#" in event.text]

    def is_in_force(self, action):
        """Return whether `action` was confirmed or waits at the broker, and no later action may have ended it."""
        for index in reversed(range(len(self.actions))):
            states = {event.state for event in self.get_events(index)}
            if self.actions[index] == OPPOSITES[action] and states != {"refused"}:
                return False
            if self.actions[index] == action and (action in states or f"#{index}#" not in self.uncertain_notes):
                return True
        return False


@pytest.fixture(autouse=True)
def skip_close_timeout(monkeypatch):
    monkeypatch.setattr(replicator, "CLOSE_TIMEOUT_S", 0)


TestOperatorActions = OperatorActions.TestCase
TestOperatorActions.settings = settings(max_examples=60, stateful_step_count=25)


def test_no_command_precedes_a_manual_at_the_end_of_a_long_queue():
    machine = OperatorActions()
    machine.start_site("automatic")
    machine.end_process("controller", "crash", absence_s=None)
    machine.send_actions(["shelve"] * 50 + ["manual"], has_id=False, iteration_count=0)
    machine.recover()
    assert [event.state for event in machine.get_events(50)] == ["manual"]


def test_no_command_is_sent_while_the_broker_refuses_an_action_subscription():
    machine = OperatorActions()
    machine.start_site("automatic")
    process = ServiceProcess(machine, "controller")
    process.connection.has_refused_subscription = True
    messages = []
    for _ in range(30):
        machine.now_us += PERIOD_US
        messages += process.run_iteration(has_flush=True)
    assert topics.COMMAND not in {message.topic for message in messages}
    assert "cannot be read" in messages[-1].payload.manual_reason


def test_repeated_id_is_not_executed_after_broker_loses_session():
    machine = OperatorActions()
    machine.start_site("automatic")
    release = json.dumps({"action": "release", "id": "1"}).encode()
    machine.broker.publish_action("steadfuse/pump/operator", release)
    machine.send_actions(["interlock"], has_id=False, iteration_count=3)
    machine.restart_broker(from_snapshot=False)
    machine.run_iterations(3, has_flush=True)
    machine.broker.publish_action("steadfuse/pump/operator", release)
    machine.run_iterations(3, has_flush=True)
    assert machine.processes["controller"].service.state["interlock"].all()
    first, repeat = [event for event in machine.broker.events if event.action_id == "1"]
    assert repeat == first


def test_session_loss_is_noticed_when_connection_drops_before_it_is_drained():
    machine = OperatorActions()
    machine.start_site("automatic")
    process = machine.processes["controller"]
    machine.restart_broker(from_snapshot=False)
    machine.now_us += 300 * SECOND_US
    process.connection.check_drained = lambda: False
    process.run_iteration(has_flush=True)  # this connection creates a new session, which the next one finds present
    del process.connection.check_drained
    process.connection.close()
    machine.run_iterations(3, has_flush=True)
    assert process.service.state["interlock"].all()
    assert not process.service.state["automatic"].any()
