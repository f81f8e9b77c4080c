"""A batch of rollouts on the wire, and the check of its columns."""

import pyarrow as pa
import pytest

from rollq.schemas.errors import RollqError
from rollq.schemas.rollouts import check_batch, from_ipc, to_ipc
from tests.drivers import Stages
from tests.tiny import write_job


def replaced(batch, name, values):
    index = batch.schema.get_field_index(name)
    return batch.set_column(index, name, values)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda b: b.drop_columns("loss_mask"), "missing or unknown: loss_mask"),
        (lambda b: replaced(b, "group", b["group"].cast(pa.int64())), "group is int64"),
        (lambda b: replaced(b, "response", pa.nulls(len(b), pa.string())), "response holds nulls"),
        (lambda b: replaced(b, "loss_mask", pa.array([[True]] * len(b))), "each response token"),
        (lambda b: b.replace_schema_metadata({"rollq.format": "3"}), "its format is 3"),
    ],
)
def test_a_batch_survives_the_wire_and_a_spoilt_one_is_refused(tmp_path, model, spoil, message):
    stages = Stages(
        write_job(tmp_path, model, rewards=[{"type": "math", "answer_column": "prompt"}])
    )
    batch = stages.generate()
    assert from_ipc(to_ipc(batch)).equals(batch, check_metadata=True)
    check_batch(batch, "generate", stages.job)
    with pytest.raises(RollqError, match=message):
        check_batch(from_ipc(to_ipc(spoil(batch))), "generate", stages.job)
