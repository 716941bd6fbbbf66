import os

import pytest

from rpcloader.system import limits

V2 = ("0::/job/step", {"job/cpu.max": "50000 100000", "job/step/cpu.max": "max 100000"})
V1 = (
    "3:cpu,cpuacct:/job\n2:memory:/job",
    {"cpu,cpuacct/job/cpu.cfs_quota_us": "100000", "cpu,cpuacct/job/cpu.cfs_period_us": "100000"},
)


def cgroups(folder, membership, files):
    for name, text in {"own": membership, **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder, folder / "own"


@pytest.mark.parametrize("layout", [V2, V1])
def test_a_cpu_quota_caps_the_workers(tmp_path, layout):
    assert limits.usable_cpus(*cgroups(tmp_path, *layout)) == 1


def test_without_a_quota_affinity_decides(tmp_path):
    found = cgroups(tmp_path, "0::/", {"cpu.max": "max 100000"})
    assert limits.usable_cpus(*found) == len(os.sched_getaffinity(0))


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/memory.max": "1000", "job/step/memory.max": "max"}),
        ("2:memory:/job", {"memory/job/memory.limit_in_bytes": "1000"}),
    ],
)
def test_the_tightest_memory_limit_applies(tmp_path, membership, files):
    assert limits.memory_limit(*cgroups(tmp_path, membership, files)) == 1000


@pytest.mark.parametrize(
    "variables",
    [{"SLURM_MEM_PER_NODE": "64"}, {"SLURM_MEM_PER_CPU": "16", "SLURM_CPUS_ON_NODE": "4"}],
)
def test_a_slurm_jobs_memory_is_a_limit_though_no_cgroup_enforces_it(
    tmp_path, monkeypatch, variables
):
    monkeypatch.setattr(os, "environ", variables | {"SLURM_JOB_ID": "7"})
    found = cgroups(tmp_path, "0::/", {})
    assert limits.memory_limit(*found) == limits.memory_free(*found) == 64 << 20
    found = cgroups(tmp_path, "0::/job_7/step", {"job_7/memory.current": str(1 << 20)})
    assert limits.memory_free(*found) == 63 << 20
