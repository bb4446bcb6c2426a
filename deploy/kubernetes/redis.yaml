# All shards keep their state here, which lets an asset move from one to another.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: redis
spec:
  serviceName: redis
  selector:
    matchLabels: { app.kubernetes.io/name: redis }
  template:
    metadata:
      labels: { app.kubernetes.io/name: redis }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: { runAsNonRoot: true, fsGroup: 10001, seccompProfile: { type: RuntimeDefault } }
      containers:
        - name: redis
          image: steadfuse-servers
          command: [bash, -c]
          # Only the password's hash shows in the list of processes.
          args:
            - >-
              hash=`printf %s "$REDISCLI_AUTH" | sha256sum | cut -c -64`;
              exec bash /etc/steadfuse/start-redis.sh /data --maxmemory 1gb
              --user default on "#$hash" "~steadfuse/*" +@all -@dangerous +info
          env:
            - name: REDISCLI_AUTH
              valueFrom: { secretKeyRef: { name: passwords, key: redis } }
          ports: [{ name: redis, containerPort: 6379 }]
          readinessProbe:
            exec: { command: [sh, -c, redis-cli ping | grep -q PONG] }
            timeoutSeconds: 5
          livenessProbe:
            tcpSocket: { port: redis }
            failureThreshold: 6
          resources:
            requests: { cpu: 50m, memory: 128Mi }
            limits: { memory: 2Gi }
          securityContext: { readOnlyRootFilesystem: true, allowPrivilegeEscalation: false, capabilities: { drop: [ALL] } }
          volumeMounts: [{ name: data, mountPath: /data }]
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        resources: { requests: { storage: 4Gi } }
---
apiVersion: v1
kind: Service
metadata:
  name: redis
spec:
  clusterIP: None
  selector: { app.kubernetes.io/name: redis }
  ports: [{ name: redis, port: 6379 }]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: redis
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: redis }
  ingress:
    - from: [{ podSelector: {} }] # this namespace alone
      ports: [{ port: redis }]
