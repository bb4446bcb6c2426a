# Your own plant in place of the demo. STEADFUSE_PLANT is a directory with plant.toml and the model.
# It is a separate project, so no state of the simulated pump reaches a real actuator.
name: steadfuse-plant

x-own: &own
  volumes:
    - type: bind
      source: ${STEADFUSE_PLANT:?set it to the folder that holds plant.toml}
      target: /plant
      read_only: true
      bind: { create_host_path: false }

services:
  simulator: { deploy: { replicas: 0 } }
  setup: *own
  gateway: *own
  preprocess: *own
  fusion: *own
  monitor: *own
  dashboard: *own
  courier: *own
  recorder: *own
  trainer: *own
  controller: { <<: *own, profiles: [control] }
  prognosis: { <<: *own, profiles: [prognosis] }
