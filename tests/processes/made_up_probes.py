"""A stand-in for the child that probes GPUs. It finds what `tell_probes` has set."""

import json
import os
import time
from pathlib import Path

from rollq.pipeline.system.child import serve


class Probes:
    def __getattr__(self, part):
        return lambda device_type: self._verdict(part)

    def _verdict(self, part):
        file = Path(os.environ["MADE_UP_VERDICTS"])
        verdicts = json.loads(file.read_text()) if file.exists() else {}
        verdict = verdicts.get(part, ["ok", "It works."])
        if verdict == "crash":
            os._exit(139)
        if verdict == "hang":
            time.sleep(600)
        if verdict == "full":
            raise RuntimeError("CUDA error: out of memory")
        return verdict


if __name__ == "__main__":
    serve(Probes())
