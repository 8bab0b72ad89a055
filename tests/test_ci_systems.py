"""The limits and conventions of containers, GitHub Actions, Jenkins and pytest-xdist."""

import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import hypothesis
import pytest
from helpers import write_spec
from hypothesis import strategies

from opcheck import cgroups
from opcheck.commands import github
from opcheck.findings import BadOutput, Report, Result
from opcheck.generation.drawing import draw_examples
from opcheck.reporting.formats import format_junit

CGROUP_V2 = {
    "membership": "0::/pod/job",
    "pod/cpu.max": "150000 100000",
    "pod/job/cpu.max": "max 100000",
    "pod/memory.max": "max",
    "pod/job/memory.max": "1000",
    "pod/job/memory.stat": "anon 300\nfile 600",
}
CGROUP_V1 = {
    "membership": "3:memory:/docker/1\n2:cpu,cpuacct:/docker/1",
    "cpu,cpuacct/cpu.cfs_quota_us": "150000",
    "cpu,cpuacct/cpu.cfs_period_us": "100000",
    "memory/memory.limit_in_bytes": "1000",
    "memory/memory.stat": "total_rss 300",
}
SOCKET_SERVER = """
from execnet.gateway_base import get_execmodel
from execnet.script import socketserver
socketserver.execmodel = get_execmodel("thread")
listener = socketserver.bind_and_listen("127.0.0.1:0", socketserver.execmodel)
print(listener.getsockname()[1], flush=True)
socketserver.startserver(listener)
"""


@pytest.mark.parametrize("files", [CGROUP_V2, CGROUP_V1])
def test_container_limits_are_read(tmp_path, monkeypatch, files):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIP_PATH", tmp_path / "membership")
    assert cgroups.read_cpu_limit() == 2
    assert cgroups.limit_memory(10**6, 10**5) == (1000, 700)


def test_github_limits_lose_no_failure_silently(monkeypatch, capsys):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary.md")
    finding = BadOutput("Wrong.", evidence=["é" * 100] * 200)
    results = [Result(f"op{index}", "spec.py").apply_findings([finding]) for index in range(40)]
    github.publish_report(Report(0, ops=results))
    annotations = capsys.readouterr().out.splitlines()
    assert len(annotations) == 10
    assert all(f"op{index}: BadOutput" in annotations[-1] for index in range(9, 40))
    assert 2**19 < Path("summary.md").stat().st_size <= 2**20
    assert "omitted for size" in Path("summary.md").read_text()


def test_junit_class_is_the_module_name():
    test_case = ElementTree.fromstring(format_junit(Report(0, ops=[Result("op", "specs/norms.py")]))).find("*/testcase")
    assert (test_case.get("classname"), test_case.get("file")) == ("specs.norms", "specs/norms.py")


def test_seed_fixes_the_draws_whatever_the_default_backend():
    default_profile = hypothesis.settings.get_profile("default")
    hypothesis.settings.register_profile("default", backend="hypothesis-urandom")
    try:
        assert draw_examples(strategies.integers(), 0, 10) == draw_examples(strategies.integers(), 0, 10)
    finally:
        hypothesis.settings.register_profile("default", default_profile)


def test_remote_xdist_workers_have_their_own_directories_and_ids(tmp_path):
    """Each socket worker gets its own copy of the specs, as on another machine."""
    spec = """
        assert os.path.basename(os.getcwd()) in ("gpu0", "gpu1")
        right = doubling()
        wrong = doubling(rule=lambda g, x: -2 * g)
    """
    spec_path = write_spec(tmp_path / "controller/specs/ops.py", spec)
    options = {"stdout": subprocess.PIPE, "text": True}
    servers = {name: subprocess.Popen([sys.executable, "-c", SOCKET_SERVER], **options) for name in ("gpu0", "gpu1")}
    try:
        command = [sys.executable, "-m", "pytest", "-q", "--dist=each", "--rsyncdir=specs", spec_path]
        for name, server in servers.items():
            port = int(server.stdout.readline())
            command += ["--tx", f"socket=127.0.0.1:{port}//id={name}//chdir={tmp_path / name}"]
        output = subprocess.run(command, cwd="controller", timeout=300, **options).stdout
    finally:
        for server in servers.values():
            server.kill()
            server.communicate()
    assert "2 failed, 2 passed" in output
    assert "opcheck run specs/ops.py::wrong" in output
