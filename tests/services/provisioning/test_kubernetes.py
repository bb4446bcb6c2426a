"""The manifests in deploy/kubernetes."""

import kubernetes_validate
import pytest

from steadfuse.topics import EXECUTOR_ROLES, SHARDED_ROLES
from tests.support.kubernetes_pods import get_pod_spec, load_manifests

MIN_KUBERNETES_VERSION = "1.32"


@pytest.mark.parametrize("version", [MIN_KUBERNETES_VERSION, kubernetes_validate.latest_version()])
def test_manifests_match_schema(version):
    for manifest in load_manifests().values():
        kubernetes_validate.validate(manifest, version, strict=True)
    misspelt = load_manifests()["StatefulSet", "shard"]
    misspelt["spec"]["template"]["spec"]["containers"][0]["livenesProbe"] = {}
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(misspelt, version, strict=True)


def test_shard_has_container_for_each_edge_service():
    containers = get_pod_spec("shard", patches=["controller.yaml", "prognosis.yaml"])["containers"]
    assert {container["args"][0] for container in containers} == {*SHARDED_ROLES} - {"simulator"}
    assert len({container["volumeMounts"][1]["subPath"] for container in containers}) == len(containers)
    data_users = {
        container["name"]
        for container in containers
        if {"name": "data", "mountPath": "/data"} in container["volumeMounts"]
    }
    assert data_users == {*EXECUTOR_ROLES, "fusion"}


def test_containers_have_probes_limits_and_no_literal_secrets():
    stateful_sets = [name for kind, name in load_manifests() if kind == "StatefulSet"]
    for container in (container for name in stateful_sets for container in get_pod_spec(name)["containers"]):
        assert container["readinessProbe"] and container["livenessProbe"] and container["resources"]["limits"]["memory"]
        assert all("valueFrom" in variable for variable in container["env"])
