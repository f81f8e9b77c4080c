apiVersion: v1
kind: Namespace
metadata:
  name: rollq
  labels: {pod-security.kubernetes.io/enforce: restricted, pod-security.kubernetes.io/warn: restricted}
---
# Whoever can write to Redis can run code on the workers, so nothing outside the namespace gets in.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: only-from-within}
spec:
  podSelector: {}
  ingress: [{from: [{podSelector: {}}]}]
