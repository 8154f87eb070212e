"""The report of `tiltlm bench` as tables."""

from typing import Any

from tiltlm.cli.reports import aligned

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
