"""The report of `tiltlm bench` as tables."""

from typing import Any

from tiltlm.cli.reports import aligned, number

LATENCIES = "first_token_ms", *(f"between_tokens_p{rank}_ms" for rank in (50, 95, 99))


def bench_lines(report: dict[str, Any]) -> list[str]:
    hardware, results = report["hardware"], report["results"]
    speeds = [["rows", "tokens", "", "first token", "p50", "p95", "p99", "tokens/s", ""]]
    steps = [["rows", "tokens", *results[0]["step_shares"], "products", "logits read", "memory", "cache"]]
    for result in results:
        size = [str(result["rows"]), f"{result['prompt_tokens']}+{result['new_tokens']}"]
        speeds.append([*size, "tiltlm", *_speed(result["tiltlm"]), ""])
        if result["transformers"]:
            speeds[-1][-1] = f"{result['speedup']:.2f}x"
            speeds.append(["", "", "transformers", *_speed(result["transformers"]), ""])
        shares = [f"{share:.0%}" for share in result["step_shares"].values()]
        limits = [f"{result['limit']['products_ms']:,.2f}", f"{result['limit']['logits_read_ms']:.3f}"]
        memory = [f"{x / 1e6:,.0f} MB" if (x := result[f"peak_{name}_bytes"]) else "-" for name in ("memory", "cache")]
        steps.append([*size, *shares, *limits, *memory])

    weights = ", random weights" if report["random_weights"] else ""
    quantised = f", with {report['weights']} weights in tiltlm alone" if report.get("weights") else ""
    controls = ", ".join(control["type"] for control in report["controls"]) or "none"
    loops = "with the C loops" if report["c_loops"] else "without the C loops, which need gcc at install"
    unequal = any(result["transformers"] and not result["transformers"]["has_all_controls"] for result in results)
    return [
        f"{report['model']}{weights}, {report['dtype']}{quantised}; controls: {controls}",
        hardware["gpu"] or f"{hardware['cpu']}, {hardware['cpu_threads']} threads, {loops}",
        ", ".join(f"{name} {version}" for name, version in report["versions"].items() if version),
        "",
        "Latency, in ms. The percentiles are of the time between tokens.",
        *aligned(speeds),
        *(["transformers ran with the bias controls only."] if unequal else []),
        "",
        "The shares of a step, its two limits in ms, and peak memory.",
        *aligned(steps),
    ]


def _speed(figures: dict[str, float]) -> list[str]:
    return [*(f"{figures[name]:,.1f}" for name in LATENCIES), f"{figures['tokens_per_second']:,.1f}"]


def load_lines(report: dict[str, Any]) -> list[str]:
    results, goals = report["results"], report["goodput"]
    rows = [["requests/s", *(f"{float(own['request_rate']):g}" for own in results)]]
    counts = {"completed": ",", "failed": ",", "request_throughput": ".2f", "output_throughput": ",.1f"}
    for name, style in (counts | ({"request_goodput": ".2f", "good_share": ".0%"} if goals else {})).items():
        rows.append([name.replace("_", " "), *(number(own[name], style) for own in results)])
    for name in ("ttft", "tpot", "itl", "e2el"):
        ranked = ([number(own[f"{rank}_{name}_ms"], ",.1f") for rank in ("median", "p90", "p99")] for own in results)
        rows.append([name.upper(), *map(" / ".join, ranked)])
    notes = [
        "Latencies are the median, p90 and p99 in ms, from when each request was due. TTFT is to the first token,",
        "TPOT a request's mean for each later token, ITL between its chunks, and E2EL to its end.",
        *(f"{count:,} failed with: {error}" for own in results for error, count in own["errors"].items()),
    ]
    if goals and (rate := report["highest_good_rate"]):
        notes.append(f"Nine requests in ten meet the goals at up to {float(rate):g} a second, of the rates tried.")
    elif goals:
        notes.append("Even at the lowest rate, fewer than nine requests in ten meet the goals.")
    place = report["url"] or report["hardware"]["gpu"] or report["hardware"]["cpu"]
    return [f"{report['model']} on {place}", "", *aligned(rows), "", *notes]


def comparison_lines(found: dict[str, Any]) -> list[str]:
    rows = [["", "", "old", "new", "change", "interval", ""]]
    for own in found["changes"]:
        interval = f"{own['low'] - 1:+.1%} to {own['high'] - 1:+.1%} ({own['confidence'] * 100:g}%)"
        figures = f"{own['old']:,.2f}", f"{own['new']:,.2f}", f"{own['ratio'] - 1:+.1%}"
        rows.append([own["case"], own["figure"], *figures, interval, "regressed" * own["regressed"]])
    verdict = (
        f"There is {'a' if found['regressed'] else 'no'} regression beyond the noise and {found['tolerance']:.0%}."
    )
    lines = ["", *aligned(rows), ""]
    if any(own["paced"] for own in found["changes"]):
        lines.append("The intervals leave out how much the machine's own speed changed. The changes include it.")
    return [*lines, verdict]
