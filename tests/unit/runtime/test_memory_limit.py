"""The limit is that of the process's own cgroup, wherever the container sees it."""

import pytest

from elasticjob.hooks import memory_limit

V2 = {"memory.max": "900\n", "memory.stat": "anon 100\nfile 500\nshmem 20\n", "memory.events": "oom 3\noom_kill 2\n"}
V1 = {
    "memory.limit_in_bytes": "900\n",
    "memory.stat": "total_rss 100\ntotal_cache 500\ntotal_shmem 20\n",
    "memory.oom_control": "oom_kill_disable 0\noom_kill 2\n",
}


@pytest.fixture
def write(tmp_path, monkeypatch):
    def write(folder, files):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (tmp_path / folder / name).write_text(text)

    monkeypatch.setattr(memory_limit, "Path", lambda path: tmp_path / path.lstrip("/"))
    return write


@pytest.mark.parametrize(
    ("cgroups", "folder", "files"),
    [
        ("0::/", "", V2),
        ("0::/kubepods/pod1/cri-containerd:a", "kubepods/pod1/cri-containerd:a", V2),
        ("5:cpu,cpuacct:/other\n4:memory:/kubepods/a\n0::/", "memory", V1),
        ("5:cpu,cpuacct:/other\n4:memory:/kubepods/a\n0::/", "memory/kubepods/a", V1),
    ],
    ids=["v2", "v2, privileged", "v1", "v1, with the host's tree"],
)
def test_the_own_cgroup_is_read(write, cgroups, folder, files):
    write("proc/self", {"cgroup": f"{cgroups}\n"})
    write(f"sys/fs/cgroup/{folder}", files)
    assert memory_limit.limit_and_use() == (900, 120)
    assert memory_limit.oom_kills() == 2


def test_a_cgroup_without_a_limit_has_none(write):
    write("proc/self", {"cgroup": "0::/a\n"})
    write("sys/fs/cgroup/a", {**V2, "memory.max": "max\n"})
    assert memory_limit.limit_and_use() is None
