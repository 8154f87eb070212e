"""Tests of the progress lines that are logged when standard error is not a terminal."""

from http_load import until
from tiltlm.cli import terminal


def test_each_stage_counts_from_zero(monkeypatch):
    lines = []
    monkeypatch.setattr(terminal, "LOG_SECONDS", 0.001)
    monkeypatch.setattr(terminal.errors, "print", lines.append)
    with terminal.show_stages() as stages:
        writing, judging = stages.counter("writing", 4), stages.counter("judging", 10)
        writing()
        writing(2)
        until(lambda: "75%: writing" in lines)
        judging()
        until(lambda: "10%: judging" in lines)
    assert lines[-1] == "10%: judging"
