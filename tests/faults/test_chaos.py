import shutil

import pytest

from ops import chaos


@pytest.mark.faults
@pytest.mark.timeout(900)
def test_one_fault_of_each_kind_changes_no_weight_and_no_metric(
    tmp_path, capsys, empty_mlflow_database
):
    shutil.copy(empty_mlflow_database, tmp_path)
    chaos.main(faults=len(chaos.FAULTS), keep=tmp_path, quick=True)
    assert capsys.readouterr().out.count("bit-identical") == 2
