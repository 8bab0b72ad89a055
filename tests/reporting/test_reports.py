import os
import re
import shlex
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import yaml
from helpers import PROJECT_ROOT, run_specs, write_spec

from opcheck.workers.op_selector import unescape_text

SPECIAL_CHARACTERS = "[/red]<script>$(id)'\"\x1b[2J\n::error::x%0A&\0"


class ParsedHtml(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes = [], set()
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}


def test_user_text_is_escaped_in_every_report(tmp_path):
    spec = f"""
        def raise_error(g, x):
            raise RuntimeError({SPECIAL_CHARACTERS!r})
        raises = doubling(rule=raise_error, name={SPECIAL_CHARACTERS!r})
        faulty = doubling(rule=lambda g, x: g)
        correct = doubling()
    """
    write_spec(tmp_path / "spec.py", spec)
    github_environment = os.environ | {
        "GITHUB_ACTIONS": "true",
        "GITHUB_STEP_SUMMARY": "summary.md",
        "GITHUB_WORKSPACE": ".",
    }
    process = run_specs("spec.py", "--junit", "out/junit.xml", "--html", "out/page.html", env=github_environment)
    replay_command = process.ops[SPECIAL_CHARACTERS]["findings"][0]["replay"]
    assert unescape_text(shlex.split(replay_command)[2]) == f"spec.py::{SPECIAL_CHARACTERS}"
    assert "[/red]<script>" in process.stdout
    assert not {"\x1b", "\0"} & set(process.stdout)

    # GitHub ignores workflow commands between ::stop-commands::TOKEN and ::TOKEN::.
    interpreted_output = re.sub(r"::stop-commands::(\w+)\n.*::\1::\n", "", process.stdout, flags=re.S)
    commands = [line for line in interpreted_output.splitlines() if line.lstrip().startswith("::")]
    assert [line.split(",title")[0] for line in commands] == [f"::error file=spec.py,line={n}" for n in (13, 14)]

    suite = ElementTree.parse("out/junit.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("3", "2")
    assert "<script>" in suite.find("testcase/failure").text

    page = ParsedHtml(Path("out/page.html").read_text())
    summary = ParsedHtml(Path("summary.md").read_text())
    assert "script" not in page.tags + summary.tags
    assert "src" not in page.attributes
    assert (page.tags.count("figure"), page.tags.count("svg"), summary.tags.count("pre")) == (4, 1, 2)


def test_terminal_report_fits_80_columns(tmp_path):
    write_spec(tmp_path / "spec.py", "correct = doubling(); faulty = doubling(rule=lambda g, x: g)")
    lines = run_specs("spec.py", env=os.environ | {"COLUMNS": "80"}).stdout.splitlines()
    assert len(lines) > 10
    assert max(map(len, lines)) <= 80


def test_action_does_not_interpolate_inputs_into_scripts():
    steps = yaml.safe_load((PROJECT_ROOT / "action.yml").read_text())["runs"]["steps"]
    scripts = [step["run"] for step in steps if "run" in step]
    assert scripts
    assert not any("${{" in script for script in scripts)
