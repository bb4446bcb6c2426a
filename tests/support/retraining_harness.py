"""Runs the edge and cloud services in one process, with variants of a model in place of retrained ones."""

from dataclasses import replace

import numpy as np

from steadfuse import topics
from steadfuse.config.loader import load_config
from steadfuse.lineage import GateCheck, Round
from steadfuse.simulation import pump
from steadfuse.timestamps import SECOND_US
from steadfuse_services.demo.tour import DEMO_CONFIG_FILE
from steadfuse_services.service_registry import create_service
from steadfuse_services.trainer.model_registry import JobOutcome
from tests.support.service_harness import ServiceHarness

DEMO_CONTROLLER = load_config(DEMO_CONFIG_FILE).controller


def make_model_variant(model, estimate_shift=0.0, **changes):
    """Return `model` with `estimate_shift` added to its estimate, and with `changes` to its description."""
    target = model.description.target
    changes["target"] = target.model_copy(update={"mean": target.mean + estimate_shift})
    return replace(model, description=model.description.model_copy(update=changes), archive=None)


def register_model(registry, model, parent=None, corrupt_files=None, ids_in_use=(), now_us=1_773_480_600 * SECOND_US):
    """Add `model` to `registry` as the outcome of a retraining run, and return its id."""
    model.save(registry.model_files.get_path(model.id))
    if corrupt_files:
        corrupt_files(registry.model_files.get_path(model.id))
    check = GateCheck(
        measure="Error of the estimate", data="recent", unit="", current=0.31, candidate=0.12, limit=0.341
    )
    result = Round(
        parent=parent or registry.base_model_id,
        start=now_us,
        end=now_us,
        seconds=600,
        used_seconds=540,
        checks=(check,),
    )
    registry.record_outcome(JobOutcome(result=result, model_id=model.id), ids_in_use, now_us)
    return model.id


class RolloutHarness(ServiceHarness):
    def __init__(self, state, names=("simulator", "preprocess", "fusion", "monitor", "trainer"), **config):
        super().__init__((), state=state, **{"retraining": {}} | config)
        self.dropped_topics = ()  # Messages on these topics are lost.
        for name in (*names, *["controller"] * ("controller" in config)):
            self.start_service(name)
        simulated_assets = self.services["simulator"].simulated_assets if "simulator" in names else {}
        for seed, asset in enumerate(simulated_assets.values()):
            asset.pump.rng = np.random.default_rng(seed)
            asset.pump.time_us = self.now_us

    def start_service(self, name):
        """Start the service `name`, or restart it as after `kill -9`."""
        self.services[name] = create_service(name, self.context)
        self.publish_messages(self.services[name].get_retained_messages())
        if name == "fusion" and "trainer" in self.services:
            self.services["trainer"].get_retained_messages()  # A broker would have retained the catalogue.

    def publish_messages(self, messages):
        super().publish_messages([message for message in messages if message.topic not in self.dropped_topics])

    def run_until_idle(self):
        """Step the services, without advancing the clock, until nothing is pending."""
        fusion = self.services["fusion"]
        published_count = None
        while (
            published_count != len(self.published)
            or fusion.get_wake_time(self.now_us) <= self.now_us
            or (fusion.secondary and fusion.secondary.loading)
        ):
            published_count = len(self.published)
            fusion.model_cache.wait_until_idle()
            self.advance_time()

    def run_ticks(self, tick_count):
        for _ in range(tick_count):
            self.advance_time(pump.PUMP_PERIOD_US / SECOND_US)
            self.run_until_idle()

    @property
    def registry(self):
        return self.services["trainer"].open_registry(self.now_us)

    @property
    def rollout_status(self):
        return next(
            topics.ROLLOUT.payload_type.decode(payload)
            for topic, payload in self.published[::-1]
            if "/_rollout/" in topic
        )

    def send_model_command(self, action, version=None, **fields):
        self.publish("steadfuse/pump/model", {"action": action, "version": version} | fields)
        self.run_until_idle()

    def get_last_model_event_text(self):
        return self.get_events("model")[-1]["text"]

    def get_column(self, topic, name):
        return np.array([message[name] for message in self.get_json_payloads(topic)], float)
