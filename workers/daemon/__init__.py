"""The worker process: its Celery consumer and its background threads."""
