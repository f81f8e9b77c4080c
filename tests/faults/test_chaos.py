import shutil

import pytest

from ops.chaos.run import main


@pytest.mark.faults
@pytest.mark.timeout(900)
def test_one_fault_of_each_kind_changes_no_weight_and_no_metric(
    tmp_path, capsys, empty_mlflow_database
):
    shutil.copy(empty_mlflow_database, tmp_path)
    main(rounds=1, keep=tmp_path)
    output = capsys.readouterr().out
    assert (output.count("bit-identical"), output.count("A broken job failed")) == (2, 1)
    assert "with the fused plan" in output
    assert "with the separate plan" in output
