"""Tests that a resumed batch job keeps the field defaults that it began with."""

import json
import shutil
from pathlib import Path

import pytest

from batches import read_records, write_rows
from tiltlm import NIWF, Valence
from tiltlm.batch.digests import VERSION_1_DEFAULTS
from tiltlm_engine.requests import sampling_params
from tiltlm_engine.requests.request import all_defaults

STORED = Path(__file__).parents[1] / "stored"
JOB = "batch", "in.jsonl", "--seed", 1, "--logprobs", 0, "--max-tokens", 12, "--model", "model"


def make_rows(niwf, bag):
    controls = [{"type": "niwf", "corpus": "prompt", **niwf}, {"type": "pplm", "words": ["key"], **bag}]
    prompt = "The lake is calm. The road runs past the lake, and the key"
    return [{"prompt": "The lake"}, *({"prompt": prompt, "controls": [control]} for control in controls)]


def logprobs_by_id(name):
    return {record["id"]: pytest.approx(record["token_logprobs"], abs=1e-5) for record in read_records(name)}


@pytest.fixture(autouse=True)
def model(run, model_folder):
    shutil.copytree(model_folder, "model")


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_job_finishes_as_it_began(run, version, monkeypatch):
    """Each was stopped after its first row. Version 1 is as commit 7e43acd wrote it."""
    monkeypatch.setattr("tiltlm.batch.digests._model_digest", lambda _: None)  # its files name a library's version
    pinned = {1: ({"strength": 1}, {"window_side": "recent"}), 2: ({"strength": 0.5}, {"window_side": "oldest"})}
    for suffix in ("", ".job.json", ".job.rows"):
        shutil.copy(STORED / f"half-done-v{version}.jsonl{suffix}", f"out.jsonl{suffix}")
    write_rows(make_rows({}, {}))
    run(*JOB, "-o", "out.jsonl")
    assert read_records()[:1] == read_records(STORED / f"half-done-v{version}.jsonl")
    resumed = {record["id"]: record["token_logprobs"] for record in read_records()}
    for other, settings in pinned.items():
        write_rows(make_rows(*settings))
        run(*JOB, "-o", f"{other}.jsonl")
        assert [logprobs_by_id(f"{other}.jsonl")[row] == resumed[row] for row in (1, 2)] == [other == version] * 2


def test_changed_defaults_do_not_affect_a_resumed_job(run, monkeypatch):
    valence = {"type": "valence", "target": "positive"}
    write_rows([{"prompt": "The"}, {"prompt": "A lake is a lake"}, {"prompt": "The road", "controls": [valence]}])
    job = *JOB, "--niwf-corpus", "prompt"
    run(*job, "-o", "whole.jsonl")
    run(*job, "-o", "out.jsonl", "--limit", 1)
    monkeypatch.setitem(NIWF._defaults_by_variant["log"], "strength", 3.0)
    monkeypatch.setitem(sampling_params.FALLBACKS, "temperature", 0.5)
    monkeypatch.setitem(sampling_params.SamplingParams._fallbacks, "temperature", 0.5)
    monkeypatch.setattr(Valence, "_defaults_by_variant", {"": {"strength": 1.0}})
    run(*job, "-o", "out.jsonl")
    run(*job, "-o", "new.jsonl")
    whole = {record["id"]: record["token_logprobs"] for record in read_records("whole.jsonl")}
    assert logprobs_by_id("out.jsonl") == whole and all(logprobs_by_id("new.jsonl")[row] != whole[row] for row in whole)


def test_every_default_that_has_changed_since_version_1_is_listed():
    """Version 2 began with version 1's defaults, but for those that were listed then."""
    recorded = json.loads((STORED / "half-done-v2.jsonl.job.json").read_text())["job"]["field_defaults"]
    current = all_defaults()
    changed = {(key, name) for key, values in recorded.items() for name in values if current[key][name] != values[name]}
    assert changed <= {(key, name) for key, values in VERSION_1_DEFAULTS.items() for name in values}
