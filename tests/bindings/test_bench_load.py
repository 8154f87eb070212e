"""`tiltlm bench --rate` and `--compare`: load metrics against a scripted server, and regressions against noise."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

import tiny
from live_server import run_server
from tiltlm.bench import targets
from tiltlm.bench.regression import compare, read_report
from tiltlm.bench.serving import Traffic, highest_good_rate, load_metrics
from tiltlm.bench.targets import Arrival, Outcome, Round, ServerTarget

STORED = Path(__file__).parents[1] / "stored"
FEW = "--num-prompts", 6, "--new-tokens", 4, "--rounds", 2


class ScriptedHandler(BaseHTTPRequestHandler):
    """A server whose prompt is a script: the seconds before each token, and then how the stream ends."""

    def do_POST(self):
        *delays, ending = json.loads(self.rfile.read(int(self.headers["content-length"])))["prompt"]
        self.send_response(429 if ending == "refused" else 200), self.end_headers()
        sent = self.server.sent[ending] = []
        for delay in delays:
            time.sleep(delay)
            sent.append(time.perf_counter())
            self.wfile.write(b'data: {"choices": [{"text": "a"}]}\n\n')
        usage = {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": len(delays)}}
        last = {"cut": "", "error": 'data: {"error": {"message": "no memory"}}\n\n'}
        self.wfile.write(last.get(ending, f"data: {json.dumps(usage)}\n\ndata: [DONE]\n\n").encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def scripted_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedHandler) as server:
        server.sent = {}
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server, ServerTarget(f"http://127.0.0.1:{server.server_port}/v1", "any")
        server.shutdown()


def test_the_percentiles_match_the_servers_delays_and_show_its_stall(scripted_server):
    """The server records when it really sent each token, so a late wake-up from its sleep does not count."""
    server, target = scripted_server
    scripts = [[0.3, 0.15, 1.5 if number == 2 else 0.15, 0.15, number] for number in range(5)]
    started = time.perf_counter()
    metrics = load_metrics([target.run([Arrival(0.1 * x[-1], {"prompt": x}) for x in scripts])], {"tpot": 450})
    sent = (np.array([np.array(server.sent[number]) - 0.1 * number for number in range(5)]) - started) * 1e3
    known = {"ttft": sent[:, 0], "itl": np.diff(sent), "tpot": (sent[:, 3] - sent[:, 0]) / 3, "e2el": sent[:, 3]}
    for name, values in known.items():
        for rank, value in (("median", np.median(values)), ("p99", np.percentile(values, 99))):
            assert metrics[f"{rank}_{name}_ms"] == pytest.approx(value, abs=100), (rank, name)
    assert metrics["p99_itl_ms"] > 1200 and metrics["good_share"] == 0.8
    assert (metrics["total_input_tokens"], metrics["total_output_tokens"]) == (35, 20)


def test_a_stream_that_is_refused_cut_or_ends_in_an_error_has_failed(scripted_server):
    endings = "refused", "cut", "error", "whole"
    metrics = load_metrics(
        [scripted_server[1].run([Arrival(0, {"prompt": [0, 0, ending]}) for ending in endings])], {"ttft": 1e6}
    )
    assert (metrics["completed"], metrics["failed"], metrics["good_share"]) == (1, 3, 0.25)
    assert all(any(part in error for error in metrics["errors"]) for part in ("429", "broke off", "no memory"))


def test_a_request_that_arrives_during_a_stall_is_timed_from_its_scheduled_arrival(monkeypatch):
    engine, clock = tiny.engine(), SimpleNamespace(now=0.0)
    step, lengths = engine.step, iter([0.01, 5, *[0.01] * 9])

    def wait(seconds):
        clock.now += seconds

    monkeypatch.setattr(engine, "step", lambda: wait(next(lengths)) or step())
    monkeypatch.setattr(targets, "time", SimpleNamespace(perf_counter=lambda: clock.now, sleep=wait))
    fields = {"prompt": [5, 6], "max_tokens": 3, "ignore_eos": True}
    result = targets.EngineTarget(engine).run([Arrival(seconds, fields) for seconds in (0, 1, 20)])
    chunks = [[0.01, 5.01, 5.02], [4.02, 4.03, 4.04], [0.01, 0.02, 0.03]]
    assert [x.chunk_times for x in result.outcomes] == [pytest.approx(x) for x in chunks]


def test_load_metrics_by_hand():
    outcomes = [Outcome([0.1, 0.4], 5, 4), Outcome([0.3], 6, 1), Outcome([9], 1, 1, "gone")]
    metrics = load_metrics([Round(outcomes, 2)], {"ttft": 200})
    names = "median_ttft_ms", "mean_tpot_ms", "mean_itl_ms", "p90_e2el_ms", "output_throughput", "request_goodput"
    assert [metrics[name] for name in names] == pytest.approx([200, 100, 300, 390, 2.5, 0.5])
    shares = {1: 1, 2: 0.9, 4: 0.5, 8: 1}
    assert highest_good_rate([{"request_rate": rate, "good_share": x} for rate, x in shares.items()]) == 2


def test_arrivals_are_a_poisson_process_with_varied_lengths_and_the_requested_mix():
    arrivals = Traffic(2000, 20, 10, 0.5, [(0.25, {"kind": 1}), (0.75, {"kind": 0})]).arrivals(8, lambda n: [0] * n)
    assert stats.kstest(np.diff([x.seconds for x in arrivals]), "expon", (0, 1 / 8)).pvalue > 0.05
    assert {len(x.fields["prompt"]) for x in arrivals} == set(range(10, 31))
    assert {x.fields["max_tokens"] for x in arrivals} == set(range(5, 16))
    assert sum(x.fields["kind"] for x in arrivals) == 500 > 3 * sum(x.fields["kind"] for x in arrivals[:500])


def test_the_command_loads_an_engine_and_compares_with_a_stored_report(run):
    flags = "--rate", "inf,200", "--mix", '0.5:{"type": "logit_bias", "bias": {"9": 2}}', "--goodput", "e2el:1e7"
    report = json.loads(run("bench", *FEW, *flags, "--json", "--plot", "load.svg"))
    assert [(x["request_rate"], x["completed"], len(x["rounds"])) for x in report["results"]] == [
        (200, 12, 2),
        ("inf", 12, 2),
    ]
    assert report["highest_good_rate"] == "inf" and "<svg" in Path("load.svg").read_text()
    stored = read_report(STORED / "load-v1.json", True)
    assert report.keys() >= stored.keys() and len(compare(stored, report, 0.05)["changes"]) == 14
    for x in (one for result in report["results"] for one in result["rounds"]):
        x["output_throughput"] = 1e12
    Path("old.json").write_text("\ufeff" + json.dumps(report, indent=1), newline="\r\n")
    assert "There is a regression" in run("bench", *FEW, *flags, "--compare", "old.json", status=1, stream="out")
    assert "made with --rate" in run("bench", "--compare", "old.json", status=2)


def test_the_command_loads_a_server_with_a_files_prompts(run, monkeypatch):
    Path("chats.jsonl").write_text('{"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}\n')
    with run_server(api_key="key") as server:
        command = "bench", *FEW, "--rate", 100, "--url", server.url
        assert "401" in run(*command, status=2)
        monkeypatch.setenv("TILTLM_API_KEY", "key")
        [result] = json.loads(run(*command, "--prompts", "chats.jsonl", "--json"))["results"]
        assert (result["completed"], result["total_output_tokens"]) == (12, 36)
        assert run(*command, "--niwf-corpus", "notes").startswith(f"tiny on {server.url}")
        assert "absent" in run(*command, "--niwf-corpus", "absent", status=2)


@pytest.mark.parametrize(
    "flags",
    [
        ["--rate", "0"],
        ["--rate", "fast"],
        ["--rate", "nan"],
        ["--rate", ","],
        ["--rate", "1", "--goodput", "ttft:inf"],
        ["--rate", "1", "--mix", "0.5:3"],
        ["--goodput", "ttft:5"],
        ["--rate", "1", "--goodput", "itl:5"],
        ["--rate", "1", "--mix", "0.7:[]", "--mix", "0.7:[]"],
        ["--rate", "1", "--mix", "niwf"],
        ["--rate", "1", "--url", "file:///a"],
    ],
)
def test_bad_flags_are_named(run, flags):
    assert flags[-2] in run("bench", *flags, status=2)


def batch_report(steps, cpu="one"):
    """Returns a report of fixed batch_report, with a round for each of these step times in ms."""
    rounds = [{"tokens_per_second": 1e3 / step, "between_tokens_p50_ms": step} for step in steps]
    size = {"rows": 1, "prompt_tokens": 8, "new_tokens": 32}
    return {"hardware": {"cpu": cpu}, "results": [size | {"tiltlm": {"rounds": rounds}}]}


def test_a_change_has_students_interval_and_noise_is_no_regression():
    rng = np.random.default_rng(0)
    old, new = rng.lognormal(2, 0.1, (2, 5))
    comparison = compare(batch_report(old), batch_report(new, "other"), 0.05)
    interval = np.exp(stats.ttest_ind(np.log(new), np.log(old)).confidence_interval())
    assert [comparison["changes"][1][end] for end in ("low", "high")] == pytest.approx(interval)
    assert comparison["warnings"] == ["the hardware differs: cpu was one, and is other"]
    pairs = rng.lognormal(2, 0.03, (100, 2, 3))
    for factor, count in ((1, 0), (0.8, 0), (1.25, 100)):
        assert (
            sum(compare(batch_report(old), batch_report(new * factor), 0.05)["regressed"] for old, new in pairs)
            == count
        )


@pytest.mark.parametrize("bound_by", ["memory", "arithmetic"])
@pytest.mark.parametrize(
    ("machine", "build", "cpu", "regressed"),
    [(1.3, 1, "one", False), (1.3, 1.2, "one", True), (1, 1.2, "one", True), (1.3, 1, "other", True)],
)
def test_a_machine_that_slows_down_between_runs_is_no_regression(bound_by, machine, build, cpu, regressed):
    noise = np.random.default_rng(0).lognormal(2, 0.01, (2, 5))
    old, new = batch_report(noise[0]), batch_report(noise[1] * machine * build, cpu)
    for report, pace in ((old, 1), (new, machine)):
        for x in report["results"][0]["tiltlm"]["rounds"]:
            x["pace_seconds"] = {"memory": 1, "arithmetic": 1} | {bound_by: pace}
    assert [x["regressed"] for x in compare(old, new, 0.05)["changes"]] == [regressed] * 2


def test_a_released_report_can_be_compared(run):
    old = json.loads((STORED / "bench-v1.json").read_text())["results"][0]
    size = [word for name in ("rows", "prompt_tokens", "new_tokens") for word in (f"--{name}", old[name])]
    command = "bench", *(str(word).replace("_", "-") for word in size), "--no-peer", "--json"
    new = json.loads(run(*command))
    change = compare(read_report(STORED / "bench-v1.json", False), new, 0.05)["changes"][0]
    assert change["old"] == pytest.approx(old["tiltlm"]["tokens_per_second"]) and change["low"] < change["high"]
    assert not change["paced"] and all(x["paced"] for x in compare(new, new, 0.05)["changes"])
    assert "not a report" in run("bench", "--compare", "notes.txt", status=2)
