"""Where and when work runs: the plan, the ledger, the store, Celery workers and MLflow logging."""
