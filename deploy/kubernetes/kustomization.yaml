# docs/scale.md says how to use this.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: steadfuse
resources: [site.yaml, redis.yaml, shards.yaml, dashboard.yaml]

images:
  - { name: steadfuse-plant, newName: registry.example.com/steadfuse-plant, newTag: "1" }
  - { name: steadfuse-servers, newName: registry.example.com/steadfuse-servers, newTag: "1" }

replicas:
  - { name: shard, count: 2 } # as `shards` in plant.toml

# With a [controller] in plant.toml, and with a life model under [prognosis]:
# patches:
#   - { path: controller.yaml, target: { kind: StatefulSet, name: shard } }
#   - { path: prognosis.yaml, target: { kind: StatefulSet, name: shard } }
