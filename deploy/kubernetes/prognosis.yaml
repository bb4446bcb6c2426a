# A patch that gives each shard a prognosis service, as a copy of the pod's first container.
- { op: copy, from: /spec/template/spec/containers/0, path: /spec/template/spec/containers/0 }
- { op: replace, path: /spec/template/spec/containers/0/name, value: prognosis }
- { op: replace, path: /spec/template/spec/containers/0/args/0, value: prognosis }
- { op: replace, path: /spec/template/spec/containers/0/volumeMounts/1/subPath, value: prognosis }
- { op: add, path: /spec/template/spec/containers/0/volumeMounts/-, value: { name: data, mountPath: /data } }
