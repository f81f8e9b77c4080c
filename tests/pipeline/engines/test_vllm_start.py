"""What vLLM's process makes of a refusal to start, which only a GPU would bring about."""

import pytest

from rollq.pipeline.engines import vllm_server
from rollq.schemas.job_file import load_job
from tests.tiny import make_model, write_job

# As vLLM 0.32 words it, in `config/compilation.py`.
FEW_STATES = "max_num_seqs (128) exceeds available Mamba cache blocks (90). Each decode sequence"


@pytest.mark.parametrize(
    ("refusal", "raised"),
    [
        (ValueError(FEW_STATES), MemoryError),
        (RuntimeError(f"Worker failed with error '{FEW_STATES}'"), MemoryError),
        (ValueError("Model architectures ['X'] are not supported"), ValueError),
    ],
)
def test_too_small_a_cache_for_a_hybrids_sequences_is_a_lack_of_memory(
    tmp_path, monkeypatch, refusal, raised
):
    def refuse(*arguments):
        raise refusal

    monkeypatch.setattr(vllm_server, "start_policy", refuse)
    job = load_job(write_job(tmp_path, make_model(tmp_path / "model")))
    with pytest.raises(raised):
        vllm_server.Server().start(job.model_dump(), str(tmp_path), None, sequences=128)
