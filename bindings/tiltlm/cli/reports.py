"""Formats the reports of `tiltlm bench` and `tiltlm eval --ratings` as lines of text."""

from typing import Any

SPEED_KEYS = "first_token_ms", *(f"between_tokens_p{percentile}_ms" for percentile in (50, 95, 99)), "tokens_per_second"
LOWER_BOUNDS = (
    ("products_ms", "matmuls", ",.2f"),
    ("states_ms", "states", ",.2f"),
    ("logits_read_ms", "logits read", ".3f"),
)


def bench_lines(report: dict[str, Any]) -> list[str]:
    """Formats a fixed-batch benchmark as two tables: speed beside transformers, and where a step's time goes."""
    hardware, results = report["hardware"], report["results"]
    speeds = [["rows", "tokens", "", "first token", "p50", "p95", "p99", "tokens/s", ""]]
    bounds = [bound for bound in LOWER_BOUNDS if bound[0] in results[0]["limit"]]
    steps = [["rows", "tokens", *results[0]["step_shares"], *(title for _, title, _ in bounds), "memory", "cache"]]
    for result in results:
        size = [str(result["rows"]), f"{result['prompt_tokens']}+{result['new_tokens']}"]
        speeds.append([*size, "tiltlm", *(f"{result['tiltlm'][key]:,.1f}" for key in SPEED_KEYS), ""])
        if result["transformers"]:
            speeds[-1][-1] = f"{result['speedup']:.2f}x"
            speeds.append(["", "", "transformers", *(f"{result['transformers'][key]:,.1f}" for key in SPEED_KEYS), ""])
        shares = [f"{share:.0%}" for share in result["step_shares"].values()]
        limits = [format(result["limit"][key], spec) for key, _, spec in bounds]
        peaks = result["peak_memory_bytes"], result["peak_cache_bytes"]
        memory = [f"{peak / 1e6:,.0f} MB" if peak else "-" for peak in peaks]
        steps.append([*size, *shares, *limits, *memory])

    weights = ", random weights" if report["random_weights"] else ""
    quantised = f", with {report['weights']} weights in tiltlm alone" if report.get("weights") else ""
    controls = ", ".join(control["type"] for control in report["controls"]) or "none"
    loops = "with the C loops" if report["c_loops"] else "without the C loops, which need the wheel or gcc"
    bias_only = any(result["transformers"] and not result["transformers"]["has_all_controls"] for result in results)
    return [
        f"{report['model']}{weights}, {report['dtype']}{quantised}; controls: {controls}",
        hardware["gpu"] or f"{hardware['cpu']}, {hardware['cpu_threads']} threads, {loops}",
        ", ".join(f"{name} {version}" for name, version in report["versions"].items() if version),
        "",
        "Latency, in ms. The percentiles are of the time between tokens.",
        *align_columns(speeds),
        *(["transformers ran with the bias controls only."] if bias_only else []),
        "",
        "The shares of a step, its limits in ms, and peak memory.",
        *align_columns(steps),
    ]


def load_lines(report: dict[str, Any]) -> list[str]:
    """Formats a load test as a table of throughput and latency, with a column for each request rate."""
    results, goals = report["results"], report["goodput"]
    rows = [["requests/s", *(f"{float(result['request_rate']):g}" for result in results)]]
    counts = {"completed": ",", "failed": ",", "request_throughput": ".2f", "output_throughput": ",.1f"}
    for name, spec in (counts | ({"request_goodput": ".2f", "good_share": ".0%"} if goals else {})).items():
        rows.append([name.replace("_", " "), *(format_number(result[name], spec) for result in results)])
    for name in ("ttft", "tpot", "itl", "e2el"):
        keys = [f"{percentile}_{name}_ms" for percentile in ("median", "p90", "p99")]
        latencies = ([format_number(result[key], ",.1f") for key in keys] for result in results)
        rows.append([name.upper(), *map(" / ".join, latencies)])
    notes = [
        "Latencies are the median, p90 and p99 in ms, from when each request was due. TTFT is to the first token,",
        "TPOT a request's mean for each later token, ITL between its chunks, and E2EL to its end.",
        *(f"{count:,} failed with: {error}" for result in results for error, count in result["errors"].items()),
    ]
    if goals and (rate := report["highest_good_rate"]):
        notes.append(f"Nine requests in ten meet the goals at up to {float(rate):g} a second, of the rates tried.")
    elif goals:
        notes.append("Even at the lowest rate, fewer than nine requests in ten meet the goals.")
    target = report["url"] or report["hardware"]["gpu"] or report["hardware"]["cpu"]
    return [f"{report['model']} on {target}", "", *align_columns(rows), "", *notes]


def comparison_lines(comparison: dict[str, Any]) -> list[str]:
    rows = [["", "", "old", "new", "change", "interval", ""]]
    for change in comparison["changes"]:
        interval = f"{change['low'] - 1:+.1%} to {change['high'] - 1:+.1%} ({change['confidence'] * 100:g}%)"
        figures = f"{change['old']:,.2f}", f"{change['new']:,.2f}", f"{change['ratio'] - 1:+.1%}"
        rows.append([change["case"], change["figure"], *figures, interval, "regressed" * change["regressed"]])
    lines = ["", *align_columns(rows), ""]
    # "paced" means that the interval, but not the change column, was corrected for drift in the machine's own speed.
    if any(change["paced"] for change in comparison["changes"]):
        lines.append("The intervals leave out how much the machine's own speed changed. The changes include it.")
    verdict = "a regression" if comparison["regressed"] else "no regression"
    return [*lines, f"There is {verdict} beyond the noise and {comparison['tolerance']:.0%}."]


def rating_lines(report: dict[str, Any]) -> list[str]:
    lines = [f"{report['raters']} raters; 95% intervals are in brackets."]
    for scale, scores in report["scales"].items():
        kappas = ", ".join(f"{name} {format_number(kappa, '.2f')}" for name, kappa in scores["kappa"].items())
        lines += ["", f"{scale}: {scores['rated']:,} of {report['items']:,} items rated; weighted kappa: {kappas}"]
        if "ties" in scores:
            rows = []
            for side in scores["sets"]:
                p_value = f"binomial p {side['binomial_p']:.2g}"
                rows.append([side["name"], format_estimate(side["preferred"], ".1%"), p_value])
            lines += align_columns([*rows, ["ties", str(scores["ties"]), ""]])
            continue
        lines += align_columns([[entry["name"], format_estimate(entry["mean"], ".2f")] for entry in scores["sets"]])
        for test in scores["tests"]:
            mann_whitney, t_test = (format_number(test[name], ".2g") for name in ("mann_whitney_p", "t_test_p"))
            lines.append(f"{' against '.join(test['sets'])}: Mann-Whitney p {mann_whitney}, t-test p {t_test}")
    return lines


def format_number(value: float | None, spec: str) -> str:
    return "-" if value is None else format(value, spec)


def format_estimate(estimate: dict[str, Any] | None, spec: str) -> str:
    value, low, high = (format_number((estimate or {}).get(name), spec) for name in ("value", "low", "high"))
    return value if low == "-" else f"{value} [{low}, {high}]"


def align_columns(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
