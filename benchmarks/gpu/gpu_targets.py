"""The GPU check's headline metrics, each beside its target for an H100 if it has one."""


def _scenarios(part):
    return {result["scenario"]: result for result in part.get("traffic", [])}


def _under_load(llama, vllm):
    """Yields the metrics of long prompts and steady arrivals: against the card's limits, and against vLLM."""
    ours = _scenarios(llama)
    if steady := ours.get("steady"):
        step = llama["steps"][1]
        name = f"Llama-8B's step at {step['rows']} rows, as a share of the time between tokens under steady arrivals"
        yield name, step["ms"] / steady["between_tokens_mean_ms"], 0.8
    for scenario, flops in llama.get("prefill_flops", {}).items():
        speed = flops / (ours[scenario]["first_token_p50_ms"] / 1e3)
        yield f"Llama-8B's {scenario}, as a share of a matmul's speed", speed / llama["matmul_flops_per_second"], 0.6
    if step := llama.get("long_step"):
        name = f"Llama-8B's step with one long row of {step['rows']}, as a share of the memory bandwidth"
        yield name, step["bytes_per_second"] / llama["copy_bytes_per_second"], 0.7
    compared = {"steady": ["first_token_p50_ms", "between_tokens_mean_ms"], "one long row": ["between_tokens_p50_ms"]}
    for scenario, peer in _scenarios(vllm).items():
        if scenario == "burst" and scenario in ours:
            yield "Against vLLM, burst: throughput", ours[scenario]["tokens_per_second"] / peer["tokens_per_second"], 1
        elif scenario in ours:
            for metric in compared.get(scenario, ["first_token_p50_ms", "between_tokens_p50_ms"]):
                yield f"Against vLLM, {scenario}: its {metric} over ours", peer[metric] / ours[scenario][metric], 1


def _default_tiles(results):
    for default in (x for x in results if x["is_default"]):
        best = min(x["prompt_ms"] for x in results if x["dim"] == default["dim"])
        yield f"The prefill's tile for heads of {default['dim']}, against the best", best / default["prompt_ms"], 0.9


def _headline_metrics(parts):
    """Yields each headline metric that the parts' results allow: its name, its value and its target."""
    llama, draw, gpt2, pplm = (parts.get(name, {}) for name in ("llama", "draw", "gpt2", "pplm"))
    for step in llama.get("steps", [])[:2]:
        name = f"Llama-8B's step at {step['rows']} rows, as a share of the memory bandwidth"
        yield name, step["bytes_per_second"] / llama["copy_bytes_per_second"], 0.7
    if result := llama.get("controls"):
        name = f"The speed with {result['rows']} different controls, as a share of the unsteered"
        yield name, result["unsteered_ms"] / result["steered_ms"], 0.97
    yield from _under_load(llama, parts.get("vllm", {}))
    yield from _default_tiles(parts.get("tiles", {}).get("tiles", []))
    if speed := draw.get("bytes_per_second"):
        yield "The draw's share of the memory bandwidth", speed / draw["copy_bytes_per_second"], 0.5
    if by_rows := draw.get("by_rows"):
        worst = min(x["eager_chain_ms"] / x["fused_ms"] for x in by_rows)
        yield "The draw against the eager chain, at its worst batch", worst, 5
    if result := gpt2.get("lockstep"):
        yield f"Steered GPT-2 against generate, at {result['rows']} rows", result["speedup"], 5
    if result := pplm.get("result"):
        yield f"PPLM-DT against the one-row baseline, at {result['rows']} rows", result["speedup"], 500
    for name in ("gpt2", "llama"):
        ours, peer = _scenarios(parts.get(name, {})).get("burst"), parts.get(f"{name}-peer", {})
        if ours and "compiled" in peer:  # at its best, whichever way that is
            best = max(peer[way]["tokens_per_second"] for way in ("eager", "compiled"))
            yield f"Mixed traffic on {name} against transformers", ours["tokens_per_second"] / best, None
    for name in ("hybrid", "moe"):
        part = parts.get(name, {})
        for step in part.get("steps", []):
            title = f"The {name} step in {step['weights']} at {step['rows']} rows, as a share of the memory bandwidth"
            yield title, step["bytes_per_second"] / part["copy_bytes_per_second"], None
        for work in ("prefill", "decode"):
            runs = {run["runner"]: run for run in part.get(work, [])}
            for weights, ours in runs.items() if (peer := runs.pop("transformers", None)) else ():
                metric = "first_token_ms" if work == "prefill" else "between_tokens_p50_ms"
                yield f"The {name} {work} in {weights} against transformers", peer[metric] / ours[metric], None


def targets(parts, judged):
    return [
        {
            "name": name,
            "measured": measured,
            "at_least": minimum,
            "met": measured >= minimum if judged and minimum else None,
        }
        for name, measured, minimum in _headline_metrics(parts)
    ]
