# The store and MLflow are your own. docs/deploying.md lists the keys of the secret `rollq`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: rollq
resources: [namespace.yaml, redis.yaml, workers.yaml]
images:
  - {name: rollq, newName: registry.example.com/rollq, newTag: 0.1.0}
configMapGenerator:
  - name: rollq
    literals:
      - ROLLQ_STORE=s3://my-bucket/rollq
      - MLFLOW_TRACKING_URI=http://mlflow.mlflow:5000
