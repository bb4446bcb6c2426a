"""The credentials and access lists that `setup` writes for the containers."""

import ssl

import pytest
from click.testing import CliRunner

from steadfuse import topic_filters
from steadfuse.config.access import DeviceAccess
from steadfuse.config.loader import load_config
from steadfuse.config.root import Config
from steadfuse_services.cli import main
from steadfuse_services.demo.tour import DEMO_MODEL_DIRECTORY
from steadfuse_services.provisioning.acl import ANONYMOUS, build_edge_grants


@pytest.fixture
def invoke_stack(tmp_path):
    def invoke_command(*arguments, config=None):
        if config is not None:
            (tmp_path / "plant.toml").write_text(f'model = "{DEMO_MODEL_DIRECTORY}"\nassets = ["pump"]\n{config}')
            arguments = *arguments, tmp_path / "plant.toml"
        return CliRunner().invoke(main, ["stack", "--keys", *map(str, (tmp_path, *arguments))])

    invoke_command("folders")
    return invoke_command


def test_edge_grants_restrict_commands_and_setpoints():
    devices = {"plc": {"assets": ["pump"], "topics": ["site/#"]}}
    grants = build_edge_grants(
        Config(assets=("pump",), access={"devices": devices, "operators": ["kim"], "viewers": ["wall"]})
    )

    def get_writers(topic):
        return {
            user
            for user, grant in grants.items()
            if any(topic_filters.matches_filter(topic_filter, topic) for topic_filter in grant.write_filters)
        }

    assert get_writers("steadfuse/pump/command") == {"controller"}
    assert get_writers("steadfuse/pump/setpoint") == {"operator", "kim"}
    assert get_writers("steadfuse/pump/setpoint/kim") == get_writers("steadfuse/pump/operator/kim") == {"kim"}
    assert get_writers("steadfuse/pump/operator/dashboard") == {"dashboard"}
    assert get_writers("steadfuse/pump/_operator_state/monitor") == {"monitor"}
    assert get_writers("steadfuse/_service/fusion") == {"fusion"}
    assert "plc" in get_writers("steadfuse/pump/sensor/a") - get_writers("steadfuse/other/sensor/a")
    assert ANONYMOUS not in grants and not grants["viewer"].write_filters and grants["wall"] == grants["viewer"]


@pytest.mark.parametrize(
    "topic", ["#", "+/pump/command", "steadfuse/pump/command", "$SYS/x", "a\nuser b", "a/#/b", "a+", ""]
)
def test_device_access_rejects_reserved_or_invalid_topics(topic):
    with pytest.raises(ValueError, match="topics"):
        DeviceAccess(topics=(topic,))


def test_password_persists_until_device_is_removed(invoke_stack, tmp_path):
    assert "none yet" in invoke_stack("password", "operator").output
    config = '[access]\nhosts = ["gw.example"]\ndevices.plc.assets = ["pump"]'
    assert invoke_stack("prepare", "--listen", "192.0.2.7", config=config).exit_code == 0
    operator_password = invoke_stack("password", "operator").output
    ca_certificate = invoke_stack("certificate").output
    assert invoke_stack("password", "plc").output.strip() not in (operator_password, "")
    names = ssl._ssl._test_decode_cert(str(tmp_path / "broker/server.crt"))["subjectAltName"]
    assert {("DNS", "gw.example"), ("IP Address", "192.0.2.7")} <= {*names}

    assert invoke_stack("prepare", config="").exit_code == 0
    assert (invoke_stack("password", "operator").output, invoke_stack("certificate").output) == (
        operator_password,
        ca_certificate,
    )
    assert "there is no user 'plc'" in invoke_stack("password", "plc").output
    assert "plc" not in (tmp_path / "broker/passwords").read_text()


@pytest.mark.parametrize(
    ("config", "expected_text"),
    [
        ('access.devices.controller.assets = ["pump"]', "another user named 'controller'"),
        ('access = { viewers = ["kim"], operators = ["kim"] }', "another user named 'kim'"),
        ('access.devices.plc.assets = ["pmup"]', "'pmup' is not among the config's assets"),
        ('access.devices."../plc".assets = ["pump"]', "line 3"),
        ('access.hosts = ["a,DNS:b"]', "line 3"),
    ],
)
def test_prepare_reports_config_error(invoke_stack, config, expected_text):
    result = invoke_stack("prepare", config=config)
    assert result.exit_code == 1 and expected_text in result.output


def test_site_config_keeps_configured_broker_and_users(invoke_stack, tmp_path):
    invoke_stack("prepare", config="")
    user_config = {
        "broker": {"url": "mqtt://theirs"},
        "dashboard": {"port": 9, "guests": False, "users": {"kim": "/kim"}},
    }
    config = Config.model_validate(user_config).merge_site_config(load_config(tmp_path / "dashboard/servers.toml"))
    assert (config.broker.url, config.broker.username, config.redis.url) == ("mqtt://theirs", None, "redis://redis")
    assert (config.dashboard.port, config.dashboard.guests) == (None, False)
    assert config.dashboard.users.keys() == {"kim", "operator"}


@pytest.mark.parametrize(("config", "expected_login"), [("", "operator"), ('access.operators = ["kim"]', None)])
def test_operator_login_is_set_only_without_named_operators(invoke_stack, tmp_path, config, expected_login):
    invoke_stack("prepare", config=config)
    merged_config = Config().merge_site_config(load_config(tmp_path / "controller/servers.toml"))
    assert merged_config.broker.operator_login == expected_login
