"""Where and when work runs: the ledger, planner, store, Celery workers and MLflow logging."""
