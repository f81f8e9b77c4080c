"""Makes the packages that the GPU check does without look absent, in every process of it.

So it runs the same on every machine, and CI fails if a contract comes to need one of them.
"""

import sys

for name in ("bitsandbytes", "celery", "kombu", "mlflow", "redis", "vllm"):
    sys.modules[name] = None
