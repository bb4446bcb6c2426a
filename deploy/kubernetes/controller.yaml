# A patch that gives each shard a controller, as a copy of the pod's first container.
- { op: copy, from: /spec/template/spec/containers/0, path: /spec/template/spec/containers/0 }
- { op: replace, path: /spec/template/spec/containers/0/name, value: controller }
- { op: replace, path: /spec/template/spec/containers/0/args/0, value: controller }
- { op: replace, path: /spec/template/spec/containers/0/volumeMounts/1/subPath, value: controller }
- { op: add, path: /spec/template/spec/containers/0/volumeMounts/-, value: { name: data, mountPath: /data } }
