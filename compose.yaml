# The closed-loop demo, with one container per service. docs/compose.md shows how to run a plant of your own.
name: steadfuse

x-container: &container
  restart: unless-stopped
  read_only: true
  tmpfs: ["/tmp:size=16m,mode=1777"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  pids_limit: 256
  logging: { driver: json-file, options: { max-size: 10m, max-file: "3" } }
  # While a container is down its name must fail fast, and must not be found under the host's search domain.
  dns_search: .
  dns_opt: ["timeout:1", "attempts:1"]
  pull_policy: never
  depends_on:
    setup: { condition: service_completed_successfully }

x-check: &check { interval: 10s, timeout: 10s, retries: 3, start_period: 30s }

x-server: &server
  <<: *container
  image: ${STEADFUSE_IMAGES:-steadfuse}-servers
  mem_limit: 512m

x-broker: &broker
  <<: *server
  healthcheck:
    <<: *check
    test: [CMD, env, XDG_CONFIG_HOME=/keys, mosquitto_sub, -i, health-check, -t, health-check, -E]

x-service: &service
  <<: *container
  image: ${STEADFUSE_IMAGES:-steadfuse}-edge
  entrypoint: [steadfuse, serve, --servers, /keys/servers.toml, --heartbeat, /tmp/heartbeat]
  mem_limit: 512m
  networks: [edge, fog]
  healthcheck:
    <<: *check
    test: [CMD-SHELL, "find /tmp/heartbeat -newermt '10 seconds ago' | grep -q ."]

x-cloud: &cloud
  <<: *service
  image: ${STEADFUSE_IMAGES:-steadfuse}-cloud
  profiles: [retraining]
  networks: [cloud]

x-build: &build
  context: .
  args: { BASE: "${STEADFUSE_BASE:-debian:trixie-slim}" }

services:
  # Runs before the others, and exits. It creates the passwords, and gives each container only its own.
  setup:
    <<: *container
    image: ${STEADFUSE_IMAGES:-steadfuse}-edge
    build: { <<: *build, target: edge }
    entrypoint: [steadfuse, stack]
    command: [prepare, /plant/plant.toml, --listen, "${STEADFUSE_LISTEN:-127.0.0.1}"]
    restart: "no"
    depends_on: {}
    mem_limit: 512m
    network_mode: none
    dns_search: []
    dns_opt: []
    volumes:
      - keys-vault:/keys/vault
      - keys-broker:/keys/broker
      - keys-cloud-broker:/keys/cloud-broker
      - keys-redis:/keys/redis
      - keys-simulator:/keys/simulator
      - keys-gateway:/keys/gateway
      - keys-preprocess:/keys/preprocess
      - keys-fusion:/keys/fusion
      - keys-monitor:/keys/monitor
      - keys-controller:/keys/controller
      - keys-dashboard:/keys/dashboard
      - keys-prognosis:/keys/prognosis
      - keys-courier:/keys/courier
      - keys-recorder:/keys/recorder
      - keys-trainer:/keys/trainer

  # Edge
  broker:
    <<: *broker
    command: [bash, /etc/steadfuse/start.sh, /etc/steadfuse/edge.conf, /keys/bridge.conf]
    networks: [edge, cloud]
    ports:
      - 127.0.0.1:${STEADFUSE_MQTT_PORT:-1883}:1883
      - ${STEADFUSE_LISTEN:-127.0.0.1}:${STEADFUSE_MQTTS_PORT:-8883}:8883
    volumes: ["keys-broker:/keys:ro", "broker:/data"]

  simulator:
    <<: *service
    command: [simulator, /plant/plant.toml]
    networks: [edge]
    volumes: ["keys-simulator:/keys:ro"]

  gateway:
    <<: *service
    command: [gateway, /plant/plant.toml]
    networks: [edge]
    volumes: ["keys-gateway:/keys:ro"]

  preprocess:
    <<: *service
    command: [preprocess, /plant/plant.toml]
    volumes: ["keys-preprocess:/keys:ro"]

  fusion:
    <<: *service
    command: [fusion, /plant/plant.toml]
    volumes: ["keys-fusion:/keys:ro", "fusion:/data"]

  monitor:
    <<: *service
    command: [monitor, /plant/plant.toml]
    volumes: ["keys-monitor:/keys:ro", "monitor:/data"]

  controller:
    <<: *service
    command: [controller, /plant/plant.toml]
    volumes: ["keys-controller:/keys:ro", "controller:/data"]

  # Fog
  redis:
    <<: *server
    build: { <<: *build, target: servers }
    command: >-
      bash /etc/steadfuse/start-redis.sh /data
      --aclfile /keys/users.acl --protected-mode no --maxmemory 256mb
    networks: [fog]
    volumes: ["keys-redis:/keys:ro", "redis:/data"]
    healthcheck:
      <<: *check
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]

  dashboard:
    <<: *service
    command: [dashboard, /plant/plant.toml]
    ports: ["127.0.0.1:${STEADFUSE_DASHBOARD_PORT:-8080}:8080"]
    volumes: ["keys-dashboard:/keys:ro", "dashboard:/data"]

  courier:
    <<: *service
    profiles: [retraining]
    command: [courier, /plant/plant.toml]
    networks: [edge]
    volumes: ["keys-courier:/keys:ro", "queue:/data"]

  prognosis:
    <<: *service
    command: [prognosis, /plant/plant.toml]
    volumes: ["keys-prognosis:/keys:ro", "prognosis:/data"]

  # Cloud
  cloud-broker:
    <<: *broker
    command: [bash, /etc/steadfuse/start.sh]
    networks: [cloud]
    ports: ["127.0.0.1:${STEADFUSE_CLOUD_PORT:-1884}:1883"]
    volumes: ["keys-cloud-broker:/keys:ro", "cloud-broker:/data"]

  recorder:
    <<: *cloud
    build: { <<: *build, target: cloud }
    command: [recorder, /plant/plant.toml]
    mem_limit: 1g
    volumes: ["keys-recorder:/keys:ro", "recordings:/data"]

  trainer:
    <<: *cloud
    command: [trainer, /plant/plant.toml]
    mem_limit: 4g
    volumes: ["keys-trainer:/keys:ro", "recordings:/data:ro", "store:/data/store"]

networks:
  edge:
  fog: { internal: true }
  cloud:

volumes:
  broker:
  cloud-broker:
  redis:
  dashboard:
  fusion:
  monitor:
  controller:
  prognosis:
  queue:
  recordings:
  store:
  keys-vault:
  keys-broker:
  keys-cloud-broker:
  keys-redis:
  keys-simulator:
  keys-gateway:
  keys-preprocess:
  keys-fusion:
  keys-monitor:
  keys-controller:
  keys-dashboard:
  keys-prognosis:
  keys-courier:
  keys-recorder:
  keys-trainer:
