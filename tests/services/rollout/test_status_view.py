"""The dashboard and the input checks follow the models that are active."""

from dataclasses import replace

import numpy as np
import pytest

from steadfuse import topics
from steadfuse.lineage import Round, SensorDrift
from steadfuse.messages.model_rollout import ModelCatalogue, ModelVersion, RetrainingAttempt, RolloutStatus
from steadfuse.timestamps import to_datetime
from steadfuse_services.dashboard.views import fleet
from steadfuse_services.dashboard.views.models import ModelsView
from steadfuse_services.live.model_metadata import build_model_metadata
from steadfuse_services.runtime.service import ServiceContext
from tests.support.retraining_harness import make_model_variant
from tests.support.service_harness import PumpHarness, ServiceHarness

FLEET_CONFIG = {"assets": [f"pump{number}" for number in range(6)], "shards": 2, "retraining": {}}


def publish_metadata(harness, tables, context):
    configured = harness.context.model
    harness.publish_messages(
        [
            topics.MODEL_METADATA.create_message(
                build_model_metadata(replace(configured, tables=tables), configured.id), context.group_id
            )
        ]
    )


def publish_catalogue(harness, *models, attempts=()):
    versions = [
        ModelVersion(number=number, id=model.id, parent=None, made=to_datetime(harness.now_us), size=1, checksum="")
        for number, model in enumerate(models, start=1)
    ]
    harness.publish_messages(
        [topics.CATALOGUE.create_message(ModelCatalogue(versions=versions, attempts=attempts), models[0].id)]
    )


def render_models_page(harness):
    return str(ModelsView(harness.services["dashboard"], has_action_access=True).render_page(harness.now_us).body)


def test_explanation_uses_predictors_of_shards_model(pump_model):
    harness = ServiceHarness(["dashboard"], **FLEET_CONFIG)
    dashboard = harness.services["dashboard"]
    tables = pump_model.tables
    _, shard = (
        ServiceContext(shard_config, harness.context.error_log)
        for shard_config in harness.context.config.split_by_shard("fusion")
    )
    assert topics.MODEL_METADATA.format_name(shard.group_id) in dashboard.get_filters(topics.MODEL_METADATA)
    publish_metadata(harness, replace(tables, predictor_weights=np.zeros_like(tables.predictor_weights)), shard)
    assets_without_predictors = {
        name for name, asset in dashboard.assets.items() if not asset.text_formatter.get_main_predictors(2, [False] * 4)
    }
    assert assets_without_predictors == {*shard.assets}


@pytest.mark.parametrize(("bounds_factor", "expected_sensors"), [(1, ["pressure"]), (100, [])])
def test_input_check_uses_active_models_range(pump_model, bounds_factor, expected_sensors):
    harness = PumpHarness(retraining={})
    tables = pump_model.tables
    harness.run_pump(1, pressure=lambda values: values * 3)  # Fusion has not published its metadata yet.
    publish_metadata(harness, replace(tables, level_bounds=bounds_factor * tables.level_bounds), harness.context)
    harness.run_pump(1, pressure=lambda values: values * 3)
    assert [event["sensor"] for event in harness.get_events("input")] == expected_sensors


def test_dashboard_shows_divergent_shards(pump_model):
    harness = ServiceHarness(["dashboard"], **FLEET_CONFIG)
    new_model = make_model_variant(pump_model, 0.01)
    publish_catalogue(harness, pump_model, new_model)

    def publish_statuses(*models):
        for shard_config, model in zip(harness.context.config.split_by_shard("fusion"), models, strict=True):
            state = {"previous": None, "candidate": None, "phase": "steady", "declined": {}}
            status = RolloutStatus(
                time=to_datetime(harness.now_us),
                family=pump_model.id,
                assets=shard_config.shard_assets,
                active=model.id,
                **state,
            )
            harness.publish_messages([topics.ROLLOUT.create_message(status, shard_config.get_service_name("fusion"))])
        return render_models_page(harness), str(
            fleet.render_fleet_page(harness.services["dashboard"], harness.now_us).body
        )

    page, overview = publish_statuses(new_model, pump_model)
    assert f"version 2 ({new_model.id}) on fusion-0; version 1 ({pump_model.id}) on fusion-1" in page
    assert page.count("Run everywhere") == 2
    assert "run different models" in overview
    assert not any(
        "different models" in text or "Run everywhere" in text for text in publish_statuses(new_model, new_model)
    )


@pytest.mark.parametrize(
    ("assets", "expected_control"), [(["pump"], 'name="accept" value="pressure"'), (["a", "b"], "Replaced")]
)
def test_dashboard_offers_to_accept_reported_drift(pump_model, assets, expected_control):
    harness = ServiceHarness(["dashboard"], assets=assets, retraining={})
    drift = SensorDrift(sensor="pressure", unit="bar", offset=0.1, accepted=False)
    result = Round(parent=pump_model.id, start=0, end=0, seconds=1, used_seconds=0, drifts=(drift,), refusal="no")
    publish_catalogue(
        harness,
        pump_model,
        attempts=[RetrainingAttempt(time=to_datetime(harness.now_us), by="", text="", version=None, found=result)],
    )
    assert expected_control in render_models_page(harness)
    assert "gave no model" in render_models_page(harness)
