apiVersion: v1
kind: Service
metadata: {name: redis}
spec:
  selector: {app: redis}
  ports: [{port: 6379}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: redis}
spec:
  serviceName: redis
  selector: {matchLabels: {app: redis}}
  template:
    metadata: {labels: {app: redis}}
    spec:
      automountServiceAccountToken: false
      securityContext:
        {runAsNonRoot: true, runAsUser: 999, fsGroup: 999, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: redis
          image: redis:7.4
          # Through its input, as any process can read another's arguments.
          command:
            - sh
            - -c
            - |
              exec redis-server - <<END
              maxmemory-policy noeviction
              appendonly yes
              save ""
              dir /data
              requirepass ${REDIS_PASSWORD:?}
              END
          env:
            - {name: REDIS_PASSWORD, valueFrom: {secretKeyRef: {name: rollq, key: REDIS_PASSWORD}}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          # A node that is short of disk first evicts the pods that use more than they asked for.
          resources: {requests: {cpu: "1", memory: 4Gi, ephemeral-storage: 1Gi}}
          readinessProbe: {tcpSocket: {port: 6379}}
          livenessProbe: {tcpSocket: {port: 6379}, initialDelaySeconds: 30}
          volumeMounts: [{name: data, mountPath: /data}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 20Gi}}}
