# A pod for each shard, with a container for each service. The pod's ordinal is its shard.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: shard
spec:
  serviceName: shard
  podManagementPolicy: Parallel # no shard waits for another
  selector:
    matchLabels: { app.kubernetes.io/name: shard }
  template:
    metadata:
      labels: { app.kubernetes.io/name: shard }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: { runAsNonRoot: true, fsGroup: 10001, seccompProfile: { type: RuntimeDefault } }
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: shard }
      containers:
        - &service
          name: gateway
          args: [gateway, /site/plant.toml]
          volumeMounts: [{ name: servers, mountPath: /servers }, { name: scratch, mountPath: /tmp, subPath: gateway }]
          image: steadfuse-plant
          command: [steadfuse, serve, --standby, --servers, /servers/servers.toml, --heartbeat, /tmp/heartbeat]
          env:
            - name: STEADFUSE_SHARD
              valueFrom: { fieldRef: { fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']" } }
            - name: STEADFUSE_BROKER_PASSWORD
              valueFrom: { secretKeyRef: { name: passwords, key: broker } }
            - name: STEADFUSE_REDIS_PASSWORD
              valueFrom: { secretKeyRef: { name: passwords, key: redis } }
          readinessProbe:
            exec: { command: [sh, -c, "find /tmp/heartbeat -newermt '10 seconds ago' | grep -q ."] }
            timeoutSeconds: 5
          livenessProbe:
            exec: { command: [sh, -c, "find /tmp/heartbeat.alive -newermt '90 seconds ago' | grep -q ."] }
            timeoutSeconds: 5
            failureThreshold: 9
          # No limit on CPU: a throttled service would delay its tick.
          resources:
            requests: { cpu: 250m, memory: 160Mi }
            limits: { memory: 512Mi }
          securityContext: { readOnlyRootFilesystem: true, allowPrivilegeEscalation: false, capabilities: { drop: [ALL] } }
        - <<: *service
          name: preprocess
          args: [preprocess, /site/plant.toml]
          volumeMounts: [{ name: servers, mountPath: /servers }, { name: scratch, mountPath: /tmp, subPath: preprocess }]
        - <<: *service
          name: fusion
          args: [fusion, /site/plant.toml]
          volumeMounts:
            - { name: servers, mountPath: /servers }
            - { name: scratch, mountPath: /tmp, subPath: fusion }
            - { name: data, mountPath: /data } # retrained models
        - <<: *service
          name: monitor
          args: [monitor, /site/plant.toml]
          volumeMounts:
            - { name: servers, mountPath: /servers }
            - { name: scratch, mountPath: /tmp, subPath: monitor }
            - { name: data, mountPath: /data } # operator state
      volumes:
        - { name: servers, configMap: { name: servers } }
        - { name: scratch, emptyDir: { sizeLimit: 64Mi } }
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: 1Gi } }
---
apiVersion: v1
kind: Service
metadata:
  name: shard
spec:
  clusterIP: None
  selector: { app.kubernetes.io/name: shard }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: shard
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app.kubernetes.io/name: shard }
