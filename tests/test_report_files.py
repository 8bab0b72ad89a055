"""Writing a report destroys no other data."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from opcheck.findings import Report
from opcheck.reporting.formats import format_junit
from opcheck.reporting.json_report import format_json
from opcheck.reporting.page import format_html
from opcheck.reporting.report_files import validate_report_paths, write_report_file
from opcheck.settings import SpecError


def test_json_on_stdout_is_appended_to_a_log():
    Path("ci.log").write_text("earlier\n")
    with open("ci.log", "a") as log:
        subprocess.run([sys.executable, "-m", "opcheck", "run", ".", "--json", "/dev/stdout"], stdout=log, timeout=300)
    content = Path("ci.log").read_text()
    assert content.startswith("earlier\n")
    report, _ = json.JSONDecoder().raw_decode(content[content.index("{\n") :])
    assert report["schema"] == 1


@pytest.mark.parametrize("directory", ["/dev/fd", "/proc/self/fd"])
@pytest.mark.parametrize("mode", ["ab", "wb"])
def test_descriptor_keeps_its_offset(directory, mode):
    with open("ci.log", mode, buffering=0) as log:
        path = Path(directory, str(log.fileno()))
        log.write(b"before ")
        validate_report_paths({"json": path})
        write_report_file(path, b"report")
        log.write(b" after")
    assert Path("ci.log").read_text() == "before report after"


def test_existing_report_keeps_its_mode():
    Path("report.json").touch(0o600)
    write_report_file(Path("report.json"), b"new")
    assert os.stat("report.json").st_mode & 0o777 == 0o600


@pytest.mark.parametrize(("name", "content"), [("a.py", "x = 1"), ("__init__.py", ""), ("pom.xml", "<project/>")])
def test_link_to_another_file_is_rejected(name, content):
    Path(name).write_text(content)
    Path("link.xml").symlink_to(name)
    with pytest.raises(SpecError, match="not a report"):
        validate_report_paths({"junit": Path("link.xml")})
    with pytest.raises(PermissionError):
        write_report_file(Path("link.xml"), b"report")
    assert Path(name).read_text() == content


@pytest.mark.parametrize("format_report", [format_json, format_junit, format_html])
def test_link_to_a_report_is_followed(format_report):
    link = Path("latest")
    link.symlink_to("report.json")
    for content in (format_report(Report(seed=0)), "new"):
        validate_report_paths({"json": link})
        write_report_file(link, content.encode())
        assert link.is_symlink() and Path("report.json").read_text() == content
