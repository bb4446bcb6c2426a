# One dashboard for all shards. Its volume holds the event log.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: dashboard
spec:
  serviceName: dashboard
  selector:
    matchLabels: { app.kubernetes.io/name: dashboard }
  template:
    metadata:
      labels: { app.kubernetes.io/name: dashboard }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: { runAsNonRoot: true, fsGroup: 10001, seccompProfile: { type: RuntimeDefault } }
      containers:
        - name: dashboard
          image: steadfuse-plant
          command: [steadfuse, serve, --servers, /servers/servers.toml, --heartbeat, /tmp/heartbeat]
          args: [dashboard, /site/plant.toml]
          env:
            - name: STEADFUSE_BROKER_PASSWORD
              valueFrom: { secretKeyRef: { name: passwords, key: broker } }
            - name: STEADFUSE_DASHBOARD_PASSWORD
              valueFrom: { secretKeyRef: { name: passwords, key: dashboard } }
          ports: [{ name: http, containerPort: 8080 }]
          # The dashboard is ready without its broker too, so that it can report the outage.
          readinessProbe:
            tcpSocket: { port: http }
          livenessProbe:
            exec: { command: [sh, -c, "find /tmp/heartbeat.alive -newermt '90 seconds ago' | grep -q ."] }
            timeoutSeconds: 5
            failureThreshold: 9
          resources:
            requests: { cpu: 250m, memory: 256Mi }
            limits: { memory: 2Gi }
          securityContext: { readOnlyRootFilesystem: true, allowPrivilegeEscalation: false, capabilities: { drop: [ALL] } }
          volumeMounts:
            - { name: servers, mountPath: /servers }
            - { name: scratch, mountPath: /tmp }
            - { name: data, mountPath: /data }
      volumes:
        - { name: servers, configMap: { name: servers } }
        - { name: scratch, emptyDir: { sizeLimit: 64Mi } }
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: 2Gi } }
---
apiVersion: v1
kind: Service
metadata:
  name: dashboard
spec:
  selector: { app.kubernetes.io/name: dashboard }
  ports: [{ name: http, port: 8080 }]
