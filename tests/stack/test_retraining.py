"""Retraining across the bridge after a regime change, and the rollout of the new model."""

import time
from contextlib import closing

import pytest

from steadfuse import topics
from tests.support.containers import OWN_PLANT_COMPOSE_FILE, ComposeStack, write_plant_directory
from tests.support.live_servers import wait_until
from tests.support.regime_change import (
    NEW_NORMAL_INTERVAL,
    RETRAINING_CONFIG,
    ROLLOUT_TOPIC,
    TRAINING_S,
    RegimeChangePlayer,
)


@pytest.fixture
def stack(tmp_path_factory):
    directory = write_plant_directory(tmp_path_factory.mktemp("plant"), ["pump"])
    (directory / "plant.toml").write_text(
        f'model = "model"\n{RETRAINING_CONFIG}[access.devices]\nplc.assets = ["pump"]\n'
    )
    with closing(ComposeStack(OWN_PLANT_COMPOSE_FILE, plant_directory=directory)) as stack, stack.use_in_test():
        stack.env["COMPOSE_PROFILES"] = "retraining"
        stack.start_containers()
        yield stack


def test_retrained_model_is_rolled_out_after_regime_change(stack, pump_model):
    def run_models_command(*arguments):
        return stack.exec_in_container("dashboard", "steadfuse", "models", *arguments, "--config", "/keys/servers.toml")

    viewer = stack.connect_client()
    viewer.wait_for_presence("online", "preprocess", "fusion", "monitor", *topics.RETRAINING_ROLES)
    player = RegimeChangePlayer(stack.connect_client("plc"), viewer)
    player.play_until(TRAINING_S // 2)
    with stack.disconnect_network("cloud-broker", "cloud"):
        player.play_until(TRAINING_S)
    stack.kill_service("recorder")
    catalogue_topic = topics.CATALOGUE.format_name(pump_model.id)
    wait_until(
        lambda: not stack.exec_in_container("courier", "find", "/data", "-name", "*.parcel") or time.sleep(1),
        "the queue",
    )
    run_models_command("mark", *NEW_NORMAL_INTERVAL)
    assert "passed the gate" in run_models_command("retrain", "--wait")
    new_model_id = viewer.wait_for_json(ROLLOUT_TOPIC, phase="waiting")["candidate"]
    run_models_command("approve", "2")
    viewer.wait_for_json(ROLLOUT_TOPIC, active=new_model_id)
    errors = player.measure_errors(pump_model)
    (new_before, new_after), (old_before, old_after) = errors
    print("the estimate's error in the new regime and the old, before and after:", errors)
    assert new_after < new_before / 2 and old_after < 1.1 * old_before

    # Only the trainer can announce a model, on either broker.
    for user, port, broker in (("operator", "MQTT", "broker"), ("recorder", "CLOUD", "cloud-broker")):
        stack.connect_client(user, port, session=f"forger-{user}").publish(
            catalogue_topic, b"forged", qos=1, retain=True
        )
        stack.wait_for_log(broker, f"Denied PUBLISH from forger-{user}")
    assert b"forged" not in viewer.get_payloads(catalogue_topic)

    stack.run_compose("up", "--detach", "--no-build", "--no-deps", "--force-recreate", "fusion")
    viewer.received.clear()
    viewer.wait_for_json(ROLLOUT_TOPIC, active=new_model_id)
    assert "rolled back" in run_models_command("rollback")
    logs = stack.run_compose("logs")
    assert "Traceback" not in logs and logs.count("Denied") == 2
