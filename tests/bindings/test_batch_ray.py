"""Tests of batch jobs and the Ray Data worker on a real local Ray cluster."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import tiny
from batches import mixed_rows, sorted_records, write_rows
from http_load import until
from tiltlm import NIWF, Preset, RequestError, TiltError, corpus_from_texts
from tiltlm.batch.tasks import Task, row_seed
from tiltlm.cli.batch import add_default_ray_address
from tiltlm.ray import Worker

os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}  # loopback alone
ray = pytest.importorskip("ray")

from tiltlm.batch.cluster import RayRunner, ray_session  # noqa: E402 (Ray reads those variables as it is imported)

PLUGIN = Path(__file__).parents[2] / "examples" / "my_controls.py"
JOB = ["batch", "in.jsonl", "--seed", "1", "--max-batch", "4", "--plugin", "my_controls.py"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("in --ray", "in --ray=local"),
        ("--ray in.csv -o x", "--ray=local in.csv -o x"),
        ("--ray --workers 2", "--ray=local --workers 2"),
        ("--ray auto in", "--ray auto in"),
        ("--ray head:6379", "--ray head:6379"),
    ],
)
def test_the_address_is_optional(arguments, expected):
    assert add_default_ray_address(arguments.split()) == expected.split()


def worker_processes(driver):
    children = set(psutil.Process(driver.pid).children(recursive=True))
    return [x for x in psutil.process_iter(["cmdline"]) if x in children and "BlockWorker" in str(x.info["cmdline"])]


@pytest.mark.slow
def test_two_workers_one_killed_give_the_results_of_one_machine(run, model_folder):
    """The assets' files are gone before the worker is, so its successor has only what the driver sent."""
    Path("my_controls.py").write_bytes(PLUGIN.read_bytes())
    tiny.head().save("head.safetensors")
    tiny.vector().save("vector.safetensors")
    Path("words.tsv").write_text("calm\t0.9\nlake\t0.1\n")
    controls = [
        {"type": "lookahead", "head": "head.safetensors", "label": 0},
        {"type": "valence", "target": "positive", "lexicon": "words.tsv"},
        {"type": "steer", "vector": "vector.safetensors"},
        {"type": "initial", "letter": "l"},
    ]
    rows, steered = mixed_rows(400), [{"prompt": "A", "controls": controls}] * 10
    write_rows(rows[:28] + steered + rows[28:] + steered)  # the driver loads the assets for its first block
    flags = ["--ppmi", "notes.txt", "--context", "cipher"]
    run(*JOB, *flags, "-o", "whole.jsonl", status=1)
    run(*JOB, *flags, "-o", "out.jsonl", "--limit", 30, status=1)

    def count_samples(name="out.jsonl"):
        return Path(name).read_text().count('"index"')

    model = ["--model", model_folder, "--dtype", "float32", "--device", "cpu"]
    command, before = [sys.executable, "-m", "tiltlm", *JOB, *flags, *model, "-o", "out.jsonl"], count_samples()
    options = {"stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "--ray", "--workers", "2"], **options) as driver:
        try:
            until(lambda: count_samples() > before or driver.poll() is not None, 300)
            workers = until(lambda: len(found := worker_processes(driver)) == 2 and found)
            for name in ("notes.txt", "head.safetensors", "vector.safetensors", "words.tsv", "my_controls.py"):
                Path(name).unlink()
            assert count_samples() < count_samples("whole.jsonl") * 0.8
            workers[0].kill()
            message = driver.communicate(timeout=300)[1]
        finally:
            driver.terminate()
    assert driver.returncode == 1 and "30 more were done before" in message and "Traceback" not in message
    assert sorted_records() == sorted_records("whole.jsonl")


@pytest.fixture(scope="module")
def local_ray():
    with ray.init("local", include_dashboard=False, log_to_driver=False, num_cpus=2):
        yield


@pytest.mark.slow
def test_a_job_with_more_workers_than_ray_can_place_finishes(local_ray, model_folder):
    options = {"model": str(model_folder), "device": "cpu", "dtype": "float32", "max_batch": 2, "revision": None}
    fields = [{"id": number, "prompt": "The lake", "seed": number, "max_tokens": 3} for number in range(30)]
    fields[7]["controls"] = [{"type": "niwf", "corpus": "absent.txt"}]
    tasks = [Task(None, row["id"], row, RequestError("n", "bad") if row["id"] == 9 else None) for row in fields]
    results = {task.id: records for task, records in RayRunner(options, [], 3).run(tasks)}
    assert "absent.txt" in results.pop(7)[0]["error"]["message"] and results.pop(9)[0]["error"]["message"] == "bad"
    engine = tiny.engine()
    assert results == {row["id"]: [engine.generate(**row)[0].to_dict()] for row in fields if row["id"] not in (7, 9)}


@pytest.mark.slow
def test_an_error_on_a_worker_keeps_its_message(local_ray, tmp_path, monkeypatch):
    monkeypatch.setattr(ray, "init", lambda *_, **__: None)  # the fixture's Ray serves
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    cluster = RayRunner({"model": str(tmp_path), "device": "cpu", "max_batch": 2}, [], 1)
    with pytest.raises(TiltError, match="^cannot load"), ray_session("local"):
        cluster.resolve_defaults([], lambda controls, engine: controls, Preset({}))


@pytest.mark.slow
def test_the_worker_in_a_users_pipeline(local_ray, model_folder):
    corpus = corpus_from_texts([tiny.TEXT], tiny.tokenizer())
    rows = [
        {"id": 1, "prompt": "The lake", "n": 2, "controls": None, "topic": "a"},
        {"id": 2, "prompt": "A key", "n": None, "controls": '[{"type": "niwf", "corpus": "notes"}]', "topic": "b"},
        {"id": 3, "prompt": "A key", "n": 0, "controls": None, "topic": "c"},
    ]
    options = {"defaults": {"seed": 5}, "assets": {"notes": corpus}, "dtype": "float32", "device": "cpu"}
    dataset = ray.data.from_items(rows).map_batches(
        Worker,
        batch_size=3,
        batch_format="pyarrow",
        fn_constructor_args=[model_folder],
        fn_constructor_kwargs=options,
        compute=ray.data.ActorPoolStrategy(size=1),
    )
    *good, bad = sorted(dataset.take_all(), key=lambda row: (row["id"], row["index"]))
    engine = tiny.engine()
    expected = engine.generate("The lake", id=1, n=2, seed=row_seed(5, 1))
    expected += engine.generate("A key", id=2, seed=row_seed(5, 2), controls=[NIWF(corpus)])
    assert [(x["topic"], x["text"]) for x in good] == list(zip("aab", (x.text for x in expected), strict=True))
    assert [json.loads(x["record"]) for x in good] == [x.to_dict() for x in expected] and "n must be" in bad["error"]


def test_the_worker_takes_token_ids_and_messages_as_arrays(model_folder):
    worker, engine = Worker(model_folder, defaults={"temperature": 0}, dtype="float32", device="cpu"), tiny.engine()
    messages = np.empty(1, object)
    messages[0] = np.array([{"role": "user", "content": "Hi"}])
    for batch, fields in [
        ({"prompt": np.array([[5, 6]])}, {"prompt": [5, 6]}),
        ({"messages": messages}, {"messages": [*messages[0]]}),
    ]:
        assert list(worker(batch)["text"]) == [engine.generate(**fields, temperature=0)[0].text]


@pytest.mark.slow
def test_a_preset_gives_the_results_and_the_errors_of_one_machine(local_ray, run, monkeypatch):
    monkeypatch.setattr(ray, "init", lambda *_, **__: None)  # the fixture's Ray serves
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    Path("shop").mkdir(), tiny.vector().save("shop/warm"), write_rows([{"prompt": "The lake"}] * 3)
    preset = 'system = "Be brief."\nseed = 1\ncontrols = [{ type = "steer", vector = "warm", layers = [1] }]'
    Path("shop/a.toml").write_text(preset), Path("shop/b.toml").write_text(preset.replace("[1]", "[40]"))
    job, on_ray = ("batch", "in.jsonl", "--no-prefix-cache", "--preset"), ("-o", "out.jsonl", "--ray", "--workers", 1)
    assert "b.toml: controls[0].layers: " in run(*job, "shop/b.toml", *on_ray, status=2)
    run(*job, "shop/a.toml", *on_ray), run(*job, "shop/a.toml", "-o", "local.jsonl")
    assert sorted_records() == sorted_records("local.jsonl")
