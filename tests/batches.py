"""Helpers that write a batch job's input, run the job, and read its output."""

import json
import signal
from pathlib import Path

from tiltlm.cli import main


def main_with_sigint(arguments):
    """Runs the command line with Ctrl-C enabled, since a background process inherits an ignored SIGINT."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    main(arguments)


def write_rows(rows, name="in.jsonl"):
    Path(name).write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))


def read_records(name="out.jsonl"):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def sorted_records(name="out.jsonl"):
    return sorted(json.dumps(record, sort_keys=True) for record in read_records(name))


def mixed_rows(count):
    """Returns rows that vary in length, samples and controls, mixed with every kind of invalid row."""
    controls = [[], [{"type": "niwf", "corpus": "notes.txt"}], [{"type": "pplm", "words": ["key"], "iterations": 1}]]
    rows = []
    for k in range(count):
        row = {"prompt": "The lake " * (k % 5), "n": 1 + k % 3, "max_tokens": 3 + k * 7 % 20}
        row |= {"controls": controls[k % 7]} if k % 7 < 3 else {}
        rows.append(row | ({"id": f"r{k}", "metadata": {"k": k}} if k % 4 else {}))
        bad = [
            "{",
            {"id": f"r{k - 1}", "prompt": "again"},
            {"prompt": "A", "max_tokens": 5000},
            {"id": [k], "prompt": ""},
        ]
        bad.append({"prompt": "A", "controls": [{"type": "niwf", "corpus": "absent.txt"}]})
        rows += [bad[k // 8 % 5]] if k % 8 == 2 else []
    return rows
