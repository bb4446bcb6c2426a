apiVersion: v1
kind: Namespace
metadata:
  name: steadfuse
  labels: { pod-security.kubernetes.io/enforce: restricted }
---
# The site-specific settings of the services. The broker is in plant.toml.
apiVersion: v1
kind: ConfigMap
metadata:
  name: servers
data:
  servers.toml: |
    state = "/data"
    redis.url = "redis://redis"
    dashboard.host = "0.0.0.0"
