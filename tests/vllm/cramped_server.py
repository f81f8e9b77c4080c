"""Real vLLM, on a device that has room for two sequences."""

import torch

from rollq.pipeline.engines.vllm_server import Server
from rollq.pipeline.system.child import serve


class Cramped(Server):
    def run(self, **arguments):
        if self._llm.llm_engine.vllm_config.scheduler_config.max_num_seqs > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().run(**arguments)


if __name__ == "__main__":
    serve(Cramped())
