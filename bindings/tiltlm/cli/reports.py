"""The reports of `tiltlm bench`, of ratings and of `tiltlm tune` as tables."""

from typing import Any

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


def rating_lines(report: dict[str, Any]) -> list[str]:
    lines = [f"{report['raters']} raters; 95% intervals are in brackets."]
    for scale, scored in report["scales"].items():
        kappas = ", ".join(f"{name} {number(kappa, '.2f')}" for name, kappa in scored["kappa"].items())
        lines += ["", f"{scale}: {scored['rated']:,} of {report['items']:,} items rated; weighted kappa: {kappas}"]
        if "ties" in scored:
            rows = [
                [x["name"], with_interval(x["preferred"], ".1%"), f"binomial p {x['binomial_p']:.2g}"]
                for x in scored["sets"]
            ]
            lines += aligned([*rows, ["ties", str(scored["ties"]), ""]])
            continue
        lines += aligned([[own["name"], with_interval(own["mean"], ".2f")] for own in scored["sets"]])
        for test in scored["tests"]:
            ranks, means = (number(test[name], ".2g") for name in ("mann_whitney_p", "t_test_p"))
            lines.append(f"{' against '.join(test['sets'])}: Mann-Whitney p {ranks}, t-test p {means}")
    return lines


def tuning_lines(report: dict[str, Any]) -> list[str]:
    rows, effect = report["rows"], report["effect"]
    names = [", ".join(f"{strength:g}" for strength in row["strengths"]) for row in rows]
    table = [[", ".join(report["tuned"]), effect["kind"], "perplexity", "", "dist-2", "looping"]]
    for name, row in zip(names, rows, strict=True):
        table.append([name + " *" * (row["scale"] == report["recommended"])])
        table[-1] += [with_interval(row["effect"], ".0%" if effect["kind"] == "accuracy" else ".3f")]
        table[-1] += [with_interval(row["perplexity"], ".1f"), f"{row['perplexity_ratio']:.2f}x"]
        table[-1] += [with_interval(row["dist_2"], ".2f"), number(row["looping"]["value"], ".0%")]
    samples = [[name, " ".join("".join(row["sample"].values()).split())] for name, row in zip(names, rows, strict=True)]
    notes = [
        f"{report['samples']:,} samples a strength; 95% intervals are in brackets.",
        f"{effect['kind'].capitalize()}: {effect['meaning']}.",
        f"Perplexity: {report['perplexity_model'] or 'the unsteered model'}'s.",
    ]
    sound = f"keep the perplexity under {report['bound']:g} times unsteered and do not loop"
    advice = f"None is recommended: of those that {sound}, none has a clear effect. Try other --scales, or a larger -n."
    for name, row in zip(names, rows, strict=True):
        if row["scale"] == report["recommended"]:
            advice = f"Recommended: {name}. It is the weakest that is about as good as the best of those that {sound}."
            advice += " It is also the strongest that was tried, so try larger --scales." * (row is rows[-1])
    return [*aligned(table), "", *aligned(samples), "", *notes, "", advice]


def number(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def with_interval(estimate: dict[str, Any] | None, style: str) -> str:
    value, low, high = (number((estimate or {}).get(name), style) for name in ("value", "low", "high"))
    return value if low == "-" else f"{value} [{low}, {high}]"


def aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
