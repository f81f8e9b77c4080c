# In each of these:
# - The grace period must hold the rest of an update and a checkpoint.
# - shareProcessNamespace makes the pod's pause process the init, which reaps what rewards orphan.
# - ephemeral-storage is for a model of 8B parameters. A limit on it would evict the pod.
# - A worker that stands aside stops touching its file: it turns unready, and later is restarted.
# - Bubblewrap cannot work at the `restricted` level, so give a job that runs the model's code a
#   SandboxFusion server. docs/deploying.md says what to loosen for bubblewrap instead.
apiVersion: apps/v1
kind: Deployment
metadata: {name: update}
spec:
  replicas: 1
  # A new pod would wait for the old one's GPUs.
  strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  selector: {matchLabels: {app: update}}
  template:
    metadata: {labels: {app: update}}
    spec:
      terminationGracePeriodSeconds: 600
      automountServiceAccountToken: false
      enableServiceLinks: false
      shareProcessNamespace: true
      securityContext:
        {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: worker
          image: rollq
          args: [worker, start, --stages, "update", --ranks, "2", --health-file, /tmp/alive]
          envFrom: [{configMapRef: {name: rollq}}, {secretRef: {name: rollq}}]
          env: [{name: ROLLQ_REDIS_URL, value: "redis://:$(REDIS_PASSWORD)@redis:6379/0"}]
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          resources:
            requests: {cpu: "8", memory: 64Gi, ephemeral-storage: 200Gi}
            limits: {nvidia.com/gpu: 2}
          startupProbe: {exec: {command: [test, -e, /tmp/alive]}, failureThreshold: 60}
          readinessProbe:
            exec: {command: [sh, -c, "find /tmp/alive -mmin -1 | grep -q ."]}
            timeoutSeconds: 10
          livenessProbe:
            exec: {command: [sh, -c, "find /tmp/alive -mmin -2 | grep -q ."]}
            periodSeconds: 30
            timeoutSeconds: 10
          volumeMounts: [{name: data, mountPath: /data}, {name: shm, mountPath: /dev/shm}]
      volumes: [{name: data, emptyDir: {}}, {name: shm, emptyDir: {medium: Memory}}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: sampler}
spec:
  replicas: 1
  # A new pod would wait for the old one's GPUs.
  strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  selector: {matchLabels: {app: sampler}}
  template:
    metadata: {labels: {app: sampler}}
    spec:
      terminationGracePeriodSeconds: 600
      automountServiceAccountToken: false
      enableServiceLinks: false
      shareProcessNamespace: true
      securityContext:
        {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: worker
          image: rollq
          args: [worker, start, --stages, "generate,logprob", --health-file, /tmp/alive]
          envFrom: [{configMapRef: {name: rollq}}, {secretRef: {name: rollq}}]
          env: [{name: ROLLQ_REDIS_URL, value: "redis://:$(REDIS_PASSWORD)@redis:6379/0"}]
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          resources:
            requests: {cpu: "4", memory: 48Gi, ephemeral-storage: 100Gi}
            limits: {nvidia.com/gpu: 1}
          startupProbe: {exec: {command: [test, -e, /tmp/alive]}, failureThreshold: 60}
          readinessProbe:
            exec: {command: [sh, -c, "find /tmp/alive -mmin -1 | grep -q ."]}
            timeoutSeconds: 10
          livenessProbe:
            exec: {command: [sh, -c, "find /tmp/alive -mmin -2 | grep -q ."]}
            periodSeconds: 30
            timeoutSeconds: 10
          volumeMounts: [{name: data, mountPath: /data}, {name: shm, mountPath: /dev/shm}]
      volumes: [{name: data, emptyDir: {}}, {name: shm, emptyDir: {medium: Memory}}]
---
# Give it a GPU if jobs have a reward model.
apiVersion: apps/v1
kind: Deployment
metadata: {name: reward}
spec:
  replicas: 1
  selector: {matchLabels: {app: reward}}
  template:
    metadata: {labels: {app: reward}}
    spec:
      terminationGracePeriodSeconds: 600
      automountServiceAccountToken: false
      enableServiceLinks: false
      shareProcessNamespace: true
      securityContext:
        {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: worker
          image: rollq
          args: [worker, start, --stages, "reward", --health-file, /tmp/alive]
          envFrom: [{configMapRef: {name: rollq}}, {secretRef: {name: rollq}}]
          env: [{name: ROLLQ_REDIS_URL, value: "redis://:$(REDIS_PASSWORD)@redis:6379/0"}]
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          resources: {requests: {cpu: "2", memory: 4Gi, ephemeral-storage: 50Gi}}
          startupProbe: {exec: {command: [test, -e, /tmp/alive]}, failureThreshold: 60}
          readinessProbe:
            exec: {command: [sh, -c, "find /tmp/alive -mmin -1 | grep -q ."]}
            timeoutSeconds: 10
          livenessProbe:
            exec: {command: [sh, -c, "find /tmp/alive -mmin -2 | grep -q ."]}
            periodSeconds: 30
            timeoutSeconds: 10
          volumeMounts: [{name: data, mountPath: /data}, {name: shm, mountPath: /dev/shm}]
      volumes: [{name: data, emptyDir: {}}, {name: shm, emptyDir: {medium: Memory}}]
