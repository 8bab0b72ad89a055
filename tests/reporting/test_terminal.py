import re

from opcheck.findings import Result
from opcheck.reporting.terminal import Terminal


def test_headline_names_every_undifferentiated_input_within_80_columns(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "80")
    names = [f"params['layer_{index}']" for index in range(12)]
    Terminal(is_verbose=False).print_event(Result("model", points=512, shapes=8, undifferentiated=names), "cpu")
    output = capsys.readouterr().out
    lines = output.splitlines()
    assert re.fullmatch(r"PASS model  not differentiated: params\['layer_0'\],.* 0.0 s", lines[0])
    assert re.findall(r"params\['\w+'\]", output) == names
    assert max(map(len, lines)) <= 80


def test_continuation_lines_of_a_note_are_indented_further(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "60")
    Terminal(is_verbose=False).print_event(Result("op", notes=["word " * 12, "short"]), "cpu")
    lines = capsys.readouterr().out.splitlines()[1:]
    assert [len(line) - len(line.lstrip()) for line in lines] == [5, 7, 5]


def test_verbose_output_lists_checks_and_signatures(capsys):
    result = Result("op", checks={"values": 1024}, signatures=["f32[3] on cpu"], skipped_signatures=["f32[9]: slow"])
    Terminal(is_verbose=False).print_event(result, "cpu")
    assert len(capsys.readouterr().out.splitlines()) == 1
    Terminal(is_verbose=True).print_event(result, "cpu")
    details = [line.strip() for line in capsys.readouterr().out.splitlines()[1:]]
    assert details == ["Check values: 1,024 points", "Signature: f32[3] on cpu", "Skipped signature: f32[9]: slow"]
