import psutil
import pytest

from tokenrail import LLM
from tokenrail.runner.memory import available_bytes


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            {
                "proc/self/cgroup": "0::/\n",
                "sys/fs/cgroup/memory.max": "9000\n",
                "sys/fs/cgroup/memory.current": "5000\n",
                "sys/fs/cgroup/memory.stat": "anon 3000\ninactive_file 2000\n",
            },
            6000,
        ),
        (
            {
                "proc/self/cgroup": "0::/pod/own\n",
                "sys/fs/cgroup/pod/own/memory.max": "max\n",
                "sys/fs/cgroup/pod/memory.max": "700\n",
                "sys/fs/cgroup/pod/memory.current": "200\n",
            },
            500,
        ),
        (
            {
                "proc/self/cgroup": "5:cpu:/\n4:memory:/docker/abc\n",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": "800\n",
                "sys/fs/cgroup/memory/memory.usage_in_bytes": "900\n",
            },
            0,
        ),
    ],
    ids=["v2", "a parent's limit", "v1, mounted at the container's own group"],
)
def test_a_containers_limit_binds(files, expected, tmp_path):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_bytes(tmp_path) == expected


def test_without_a_limit_it_is_the_machines(tmp_path):
    assert available_bytes(tmp_path) == pytest.approx(psutil.virtual_memory().available, rel=0.2)


def test_the_cache_stays_within_its_share(tiny_folder, monkeypatch):
    monkeypatch.setattr("tokenrail.runner.memory.available_bytes", lambda: 10_000_000)
    llm = LLM(tiny_folder)
    results = llm.generate([[token] * 500 for token in range(50, 90)], max_tokens=2)
    assert [result.outputs[0].finish_reason for result in results] == ["length"] * 40
    runner = llm._engine.runner
    assert runner.cells <= runner.capacity + 1024 < 40 * 500 / 3
