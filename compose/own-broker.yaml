# After own-plant.yaml: leaves out both brokers, for the one under [broker] in plant.toml.
x-host: &host
  extra_hosts: ["host.docker.internal:host-gateway"]

services:
  broker: { deploy: { replicas: 0 } }
  cloud-broker: { deploy: { replicas: 0 } }
  gateway: *host
  preprocess: *host
  fusion: *host
  monitor: *host
  dashboard: *host
  controller: *host
  courier: *host
  recorder: *host
  trainer: *host
  prognosis: *host
