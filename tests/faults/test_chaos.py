import pytest

from ops import chaos


@pytest.mark.faults
@pytest.mark.timeout(900)
def test_one_fault_of_each_kind_changes_no_weight_and_no_metric(tmp_path, capsys):
    chaos.main(faults=len(chaos.FAULTS), keep=tmp_path)
    assert capsys.readouterr().out.count("bit-identical") == 2
