"""The client behind `steadfuse models`: sends a `ModelCommand`, and waits for its result."""

import time
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import Any, Literal

from pydantic import ValidationError

from steadfuse import topic_filters, topics
from steadfuse.config.root import Config
from steadfuse.config.servers import BrokerConfig
from steadfuse.errors import SteadfuseError
from steadfuse.messages.alarms import Event
from steadfuse.messages.model_rollout import ModelCatalogue, ModelCommand, RetrainingAttempt, RolloutStatus
from steadfuse.timestamps import SECOND_US
from steadfuse.topics import Message, Role
from steadfuse.validation import format_first_error
from steadfuse_services.clients.client_runner import iterate_client
from steadfuse_services.rollout.sensor_advice import format_sensor_advice
from steadfuse_services.rollout.status_view import RolloutView
from steadfuse_services.runtime import service_metrics
from steadfuse_services.runtime.error_log import ErrorLog
from steadfuse_services.runtime.service import Service, ServiceContext

FIRST_MESSAGE_TIMEOUT_S = 5
RETAINED_WAIT_S = 0.5
RESPONSE_TIMEOUT_S = 30
RUN_TIMEOUT_S = 3700
NO_RESPONSE_TEXT = "has not responded: check that it is running, and that this login may send commands"
SUBSCRIBED_TOPICS = (topics.ROLLOUT, topics.GROUP_ROLLOUT, topics.CATALOGUE, topics.EVENT)


class ModelTopicListener(Service):
    role = Role.OPERATOR

    def __init__(self, context: ServiceContext) -> None:
        super().__init__(context)
        self.received: list[Message] = []
        self.outbox: list[Message] = []
        # RabbitMQ sends no retained message to a wildcard filter, so exact topics are requested as they become known.
        self.retained_requests: list[str] = []
        self.requested_topics: set[str] = set()

    def get_external_filters(self) -> Sequence[str]:
        return [topic.format_name() for topic in (*SUBSCRIBED_TOPICS, topics.SERVICE_METRICS)]

    def handle_external_message(self, topic: str, payload: bytes, is_retained: bool, now_us: int) -> None:
        if match := topics.match_topic(topic):
            message = Message(*match, match[0].payload_type.decode(payload), is_retained)
            if message.topic is not topics.SERVICE_METRICS:
                self.received.append(message)
            elif message.names[0].startswith(Role.FUSION):
                self._request_retained(topics.ROLLOUT.format_name(message.names[0]))
            if isinstance(message.payload, RolloutStatus):
                self._request_retained(topics.CATALOGUE.format_name(message.payload.family))

    def get_rollouts(self) -> list[RolloutStatus]:
        return [message.payload for message in self.received if isinstance(message.payload, RolloutStatus)]

    def _request_retained(self, topic: str) -> None:
        if topic not in self.requested_topics:
            self.requested_topics.add(topic)
            self.retained_requests.append(topic)

    def step(self, now_us: int) -> list[Message]:
        messages = self.outbox
        self.outbox = []
        return messages


class ModelCommandClient:
    def __init__(
        self, broker: BrokerConfig, assets: Sequence[str], asset: str | None, by: str | None, note: str | None
    ) -> None:
        """Connect to `broker`, and collect the rollout state.

        `assets` are the config's assets, and `asset` is the one selected with --asset. `by` and `note` are attached to
        every command.
        """
        self.asset = asset
        self.author_fields = {"by": by, "note": note}
        self.listener = ModelTopicListener(ServiceContext(Config(assets=("any",), broker=broker), ErrorLog()))
        self._iterations = iterate_client(self.listener, retained_requests=self.listener.retained_requests)
        self._model_events: dict[str, Event] = {}
        self._receive_messages(FIRST_MESSAGE_TIMEOUT_S, until=self.listener.get_rollouts)
        if any(
            topic_filters.matches_filter(topics.ROLLOUT.format_name(), topic)
            for topic in self.listener.requested_topics
        ):
            # Wait for the service metrics, which name the other shards.
            self._receive_messages(service_metrics.REPORT_INTERVAL_US / SECOND_US)
        self._receive_messages(RETAINED_WAIT_S)
        self.rollout_view = self._select_plant({asset} if asset else {*assets})
        self._process_received()

    def close(self) -> None:
        self._iterations.close()

    def _receive_messages(self, timeout_s: float, until: Callable[[], object] = lambda: False) -> bool:
        deadline_s = time.monotonic() + timeout_s
        for _ in self._iterations:
            if (is_done := bool(until())) or time.monotonic() > deadline_s:
                return is_done
        raise KeyboardInterrupt  # Only a shutdown request ends the iterations.

    def _select_plant(self, assets: set[str]) -> RolloutView:
        rollouts = self.listener.get_rollouts()
        if not (matching_rollouts := [rollout for rollout in rollouts if not assets or assets & {*rollout.assets}]):
            broker_url = self.listener.context.config.broker.url
            raise SteadfuseError(
                f"no fusion service with [retraining] is known at {broker_url}{' for that asset' * bool(assets)}"
            )
        newest_rollout = max(matching_rollouts, key=lambda rollout: rollout.time)
        plant_assets = {
            asset
            for rollout in matching_rollouts
            if rollout.family == newest_rollout.family
            for asset in rollout.assets
        }
        if any(plant_assets.isdisjoint(rollout.assets) for rollout in matching_rollouts):
            raise SteadfuseError("several plants share this broker: select one with --asset or --config")
        return RolloutView(newest_rollout.family, plant_assets)

    def _process_received(self) -> None:
        while self.listener.received:
            if (message := self.listener.received.pop(0)).topic is not topics.EVENT:
                self.rollout_view.handle_message(message)
            elif message.payload.kind == "model":
                self._model_events[message.names[0]] = message.payload

    def _wait_until(self, condition: Callable[[], object], timeout_s: float) -> bool:
        def check_condition() -> object:
            self._process_received()
            return condition()

        return self._receive_messages(timeout_s, check_condition)

    def _wait_for_trainer(self, condition: Callable[[], object], timeout_s: float) -> None:
        if not self._wait_until(condition, timeout_s):
            raise SteadfuseError(f"the trainer {NO_RESPONSE_TEXT}")

    def _build_command(self, **fields: Any) -> ModelCommand:
        try:
            return ModelCommand.model_validate(fields | self.author_fields)
        except ValidationError as error:
            raise SteadfuseError(format_first_error(error)) from error

    def _send_command(self, asset: str, command: ModelCommand) -> None:
        self.listener.outbox.append(topics.MODEL_COMMAND.create_message(command, asset))

    @property
    def catalogue(self) -> ModelCatalogue:
        if self.rollout_view.catalogue is None:
            raise SteadfuseError("no trainer has announced itself on this broker")
        return self.rollout_view.catalogue

    def describe_models(self) -> Iterator[str]:
        for name, rollout in self.rollout_view.get_statuses().items():
            phase = self.rollout_view.describe_phase(rollout, "; ")
            yield f"{name} runs {self.rollout_view.format_model(rollout.active)}{phase}"
        if divergence := self.rollout_view.describe_divergence():
            yield f"{divergence}. Roll back, or approve one of them"
        for version in self.catalogue.versions:
            origin = (
                f"from {self.rollout_view.format_model(version.parent)}" if version.parent else "the configured model"
            )
            rejection = self.rollout_view.describe_rejection(version.id, "; ")
            yield f"{version}: {version.made:%Y-%m-%d %H:%M %Z}, {origin}{rejection}"
        for mark in self.catalogue.marks:
            yield f"marked as normal: {mark.asset} from {mark.start.isoformat()} to {mark.end.isoformat()}"
        for attempt in self.catalogue.attempts[-1:]:
            yield f"last retraining run: {attempt.time:%Y-%m-%d %H:%M %Z}, {attempt.text}"
            yield from self._describe_sensor_findings(attempt)
        if self.catalogue.training_since:
            yield "a retraining run is in progress"

    def _describe_sensor_findings(self, attempt: RetrainingAttempt) -> list[str]:
        if (retraining_run := attempt.found) is None:
            return []
        has_one_asset = len(self.rollout_view.assets) == 1
        remedy = "run `models retrain --accept`" if has_one_asset else "send the `replaced` action to its asset"
        advice = [format_sensor_advice(name, remedy) for name in retraining_run.suspect_sensors]
        return [f"  {sentence}" for sentence in (*retraining_run.sensor_notes, *advice)]

    def request_retraining(self, accept: Sequence[str], is_blocking: bool) -> str:
        previous_start_time = self.catalogue.training_since
        self._send_command(min(self.rollout_view.assets), self._build_command(action="retrain", accept=accept))
        if previous_start_time and not is_blocking:
            self._receive_messages(RETAINED_WAIT_S)
            return "a retraining run is in progress, and another will follow it"
        start_timeout_s = RUN_TIMEOUT_S if previous_start_time else RESPONSE_TIMEOUT_S
        self._wait_for_trainer(
            lambda: self.catalogue.training_since not in (None, previous_start_time), start_timeout_s
        )
        if not is_blocking:
            return "a retraining run has started"
        previous_attempts = self.catalogue.attempts
        self._wait_for_trainer(lambda: self.catalogue.attempts != previous_attempts, RUN_TIMEOUT_S)
        attempt = self.catalogue.attempts[-1]
        text = "\n".join([attempt.text, *self._describe_sensor_findings(attempt)])
        if attempt.version is None:
            raise SteadfuseError(text)
        return text

    def update_normal_interval(self, action: Literal["mark", "unmark"], start: datetime, end: datetime) -> str:
        if (asset := self.asset) is None:
            asset, *other_assets = self.rollout_view.assets
            if other_assets:
                raise SteadfuseError("select one asset with --asset")
        previous_marks = self.catalogue.marks
        if action == "mark" and asset not in self.catalogue.recorded:
            raise SteadfuseError(f"{asset} is not recorded: see `assets` under [retraining]")
        if action == "unmark" and not any(mark.has_overlap(asset, start, end) for mark in previous_marks):
            raise SteadfuseError(f"{asset} has no mark in that interval")
        self._send_command(asset, self._build_command(action=action, start=start, end=end))
        self._wait_for_trainer(lambda: self.catalogue.marks != previous_marks, RESPONSE_TIMEOUT_S)
        return f"{action}ed; this applies from the next retraining run"

    def decide_version(self, action: Literal["approve", "reject"], version: str) -> list[str]:
        if not (
            model_ids := [entry.id for entry in self.catalogue.versions if version in (entry.id, str(entry.number))]
        ):
            raise SteadfuseError(f"there is no version {version!r}; see `steadfuse models list`")
        return self._send_to_fusion(self._build_command(action=action, version=model_ids[0]))

    def request_rollback(self) -> list[str]:
        """Roll back the newest active model. Shards that run an older model have already rolled back."""
        rollouts = self.rollout_view.get_statuses()
        version_numbers = {self.rollout_view.base_model_id: 0}
        version_numbers |= (
            {entry.id: entry.number for entry in self.rollout_view.catalogue.versions}
            if self.rollout_view.catalogue
            else {}
        )
        newest_model_id = max(
            (rollout.active for rollout in rollouts.values()), key=lambda model_id: version_numbers.get(model_id, 1)
        )
        return self._send_to_fusion(self._build_command(action="rollback", version=newest_model_id))

    def _send_to_fusion(self, command: ModelCommand) -> list[str]:
        if not (assets := self.rollout_view.find_recipients(command)):
            raise SteadfuseError(f"{self.rollout_view.format_model(command.version or '')} is already active")
        self._model_events.clear()
        for asset in assets.values():
            self._send_command(asset, command)
        self._wait_until(lambda: self._model_events.keys() >= {*assets.values()}, RESPONSE_TIMEOUT_S)
        responses = {name: self._model_events.get(asset) for name, asset in assets.items()}
        lines = [
            f"{name}: {event.text}" if event else f"{name} {NO_RESPONSE_TEXT}" for name, event in responses.items()
        ]
        if any(event is None or event.state == "refused" for event in responses.values()):
            raise SteadfuseError("\n".join(lines))
        return lines
