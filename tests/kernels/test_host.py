"""What fxlathe learns about the machine that it runs on."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from fxlathe.kernels import native
from fxlathe.kernels.quota import cpu_quota, memory_limit


def test_an_unknown_instruction_set_is_refused():
    assert native.available_isas()[0] == "portable"
    with pytest.raises(ValueError, match="'sve3', which this CPU cannot run"):
        native.forced_isa("sve3").__enter__()


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="no flags")
def test_instruction_sets_follow_the_flags_that_linux_lists():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    avx2 = {"avx2", "fma", "f16c"}
    avx512 = avx2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
    for isa, needed in (
        ("avx2", avx2),
        ("avx_vnni", avx2 | {"avx_vnni"}),
        ("avx512", avx512),
        ("avx512_vnni", avx512 | {"avx512_vnni"}),
    ):
        assert (isa in native.available_isas()) == (needed <= flags)
    assert "neon" not in native.available_isas()


@pytest.mark.skipif(sys.platform != "linux", reason="no affinity")
def test_binding_the_threads_does_not_shrink_the_team():
    code = "from fxlathe.kernels import native; print(native.threads())"
    bound = os.environ | {"OMP_PROC_BIND": "true", "OMP_NUM_THREADS": "2"}
    threads = int(subprocess.check_output([sys.executable, "-c", code], env=bound))
    assert threads == min(2, len(os.sched_getaffinity(0)), cpu_quota() or 2)


V1, V2 = "cgroup cgroup rw,cpu,cpuacct", "cgroup2 cgroup2 rw"


def v1(quota):
    return {"cpu.cfs_quota_us": f"{quota}\n", "cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("kind", "root", "groups", "files", "cpus"),
    [
        (V2, "/", "0::/", {"cpu.max": "150000 100000\n"}, 2),
        (V2, "/", "0::/", {"cpu.max": "max 100000\n"}, None),
        (V2, "/", "0::/a/b", {"a/cpu.max": "30000 10000\n", "a/b/cpu.max": "80000 10000\n"}, 3),
        (V2, "/", "0::/a", {"a/cpu.max": "max 100000\n", "b/cpu.max": "10000 10000\n"}, None),
        (V1, "/docker/1f", "3:cpuset:/x\n2:cpu,cpuacct:/docker/1f", v1(50000), 1),
        (V1, "/", "2:cpu,cpuacct:/", v1(-1), None),
    ],
)
def test_the_cpu_quota(tmp_path, kind, root, groups, files, cpus):
    assert cpu_quota(process(tmp_path, kind, root, groups, files)) == cpus


def process(folder, kind, root, groups, files):
    mounts = f"9 1 0:5 / / rw - ext4 /dev/a rw\n37 9 0:33 {root} {folder}/fs rw shared:4 - {kind}"
    files = {f"fs/{name}": text for name, text in files.items()}
    for name, text in (files | {"cgroup": groups, "mountinfo": mounts}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def test_the_memory_limit(tmp_path):
    files = {"a/memory.max": "5000\n", "a/b/memory.max": "max\n"}
    assert memory_limit(process(tmp_path / "2", V2, "/", "0::/a/b", files)) == 5000
    kind, files = "cgroup cgroup rw,memory", {"memory.limit_in_bytes": "7000\n"}
    assert memory_limit(process(tmp_path / "1", kind, "/", "4:memory:/", files)) == 7000
    assert memory_limit(tmp_path) > 1 << 28


def test_a_system_without_cgroups_has_no_quota(tmp_path):
    assert cpu_quota(tmp_path) is None
