"""Host memory within the limits of cgroups, whose files are laid out as the kernel's are."""

from types import SimpleNamespace

import psutil
import pytest

from rollq.pipeline.system import cgroups
from rollq.pipeline.system.cgroups import host_memory

GIB = 2**30


def version_2(limit, usage, cached=0):
    stat = f"anon 1\nfile {cached + 7}\nactive_file {cached // 2}\ninactive_file {cached // 2}\n"
    return {"memory.max": limit, "memory.current": usage, "memory.stat": stat}


def version_1(limit, usage, cached=0):
    stat = f"inactive_file 0\ntotal_active_file 0\ntotal_inactive_file {cached}\n"
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": usage, "memory.stat": stat}


@pytest.mark.parametrize(
    ("own", "folders", "total", "available"),
    [
        pytest.param("0::/", {"": version_2(8 * GIB, 7 * GIB, 2 * GIB)}, 8, 3, id="docker"),
        pytest.param(
            "0::/slurm/job/step",
            {"slurm/job": version_2(16 * GIB, 12 * GIB), "slurm/job/step": version_2("max", GIB)},
            16,
            4,
            id="limit-on-a-parent",
        ),
        pytest.param(
            "5:cpu,cpuacct:/other\n4:memory:/docker/abc\n0::/",
            {"memory": version_1(4 * GIB, 4 * GIB, GIB), "memory/other": version_1(GIB, 0)},
            4,
            1,
            id="version-1-with-the-hosts-path",
        ),
        pytest.param("4:memory:/", {"memory": version_1(2**63 - 4096, GIB)}, 512, 100, id="none"),
        pytest.param("0::/", {"": version_2(256 * GIB, GIB)}, 256, 100, id="machine-is-fuller"),
        pytest.param("0::/", {"": version_2(GIB, 2 * GIB)}, 1, 0, id="over-its-limit"),
        pytest.param(None, {}, 512, 100, id="no-cgroups"),
    ],
)
def test_the_tightest_limit_counts(tmp_path, monkeypatch, own, folders, total, available):
    machine = SimpleNamespace(total=512 * GIB, available=100 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: machine)
    monkeypatch.setattr(cgroups, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(cgroups, "MOUNT", tmp_path)
    if own:
        (tmp_path / "own").write_text(f"{own}\n")
    for folder, files in folders.items():
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (tmp_path / folder / name).write_text(f"{content}".rstrip() + "\n")
    assert host_memory() == (total * GIB, available * GIB)
    assert host_memory().percent == pytest.approx(100 - 100 * available / total)
