"""The manifests in deploy/kubernetes, and their pods as plain containers."""

import re
from pathlib import Path

import jsonpatch
import yaml

MANIFEST_DIRECTORY = Path(__file__).parents[2] / "deploy/kubernetes"
POD_INDEX_FIELD = "metadata.labels['apps.kubernetes.io/pod-index']"


def _load_documents(name):
    return [*yaml.safe_load_all((MANIFEST_DIRECTORY / name).read_text())]


def load_manifests(patches=("controller.yaml",)):
    """Return the manifests by kind and name, with `patches` applied to the shard."""
    (kustomization,) = _load_documents("kustomization.yaml")
    manifests = {
        (document["kind"], document["metadata"]["name"]): document
        for name in kustomization["resources"]
        for document in _load_documents(name)
    }
    for patch in patches:
        manifests["StatefulSet", "shard"] = jsonpatch.apply_patch(
            manifests["StatefulSet", "shard"], *_load_documents(patch)
        )
    return manifests


def get_pod_spec(name, **options):
    return load_manifests(**options)["StatefulSet", name]["spec"]["template"]["spec"]


def convert_to_compose(name, ordinal, images, passwords, directory):
    """Return a StatefulSet's pod as Compose services. Its `exec` readiness probes become health checks."""
    pod = get_pod_spec(name)
    services = {}
    volumes = {volume["name"]: volume for volume in pod.get("volumes", [])}

    def resolve_variable(source):
        if "fieldRef" in source:
            return {POD_INDEX_FIELD: str(ordinal)}[source["fieldRef"]["fieldPath"]]
        return passwords[source["secretKeyRef"]["key"]]

    def escape_dollars(arguments):
        return [argument.replace("$", "$$") for argument in arguments]

    for container in pod["containers"]:
        service = {
            "image": images[container["image"]],
            "entrypoint": escape_dollars(container["command"]),
            "command": escape_dollars(container["args"]),
            "environment": {variable["name"]: resolve_variable(variable["valueFrom"]) for variable in container["env"]},
            "read_only": container["securityContext"]["readOnlyRootFilesystem"],
            "cap_drop": container["securityContext"]["capabilities"]["drop"],
            "mem_limit": re.sub("i$", "b", container["resources"]["limits"]["memory"]),
            "volumes": [],
            "tmpfs": [],
        }
        services[f"{container['name']}{ordinal}" if name == "shard" else name] = service
        if probe := container["readinessProbe"].get("exec"):
            service["healthcheck"] = {"test": ["CMD", *probe["command"]], "interval": "5s", "start_period": "2m"}
        for mount in container["volumeMounts"]:
            if source := volumes.get(mount["name"], {}).get("configMap"):
                for file, text in load_manifests()["ConfigMap", source["name"]]["data"].items():
                    (directory / file).write_text(text)
                    (directory / file).chmod(0o644)
                    service["volumes"].append(f"{directory / file}:{mount['mountPath']}/{file}:ro")
            elif mount["name"] not in volumes:  # A volume claim becomes an anonymous volume.
                service["volumes"].append(mount["mountPath"])
            else:
                service["tmpfs"].append(f"{mount['mountPath']}:mode=1777")
    return services
