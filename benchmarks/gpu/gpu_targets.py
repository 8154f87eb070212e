"""The GPU check's headline metrics, each beside its target for an H100 if it has one."""


def _headline_metrics(parts):
    """Yields each headline metric that the parts' results allow: its name, its value and its target."""
    llama, draw, gpt2, pplm = (parts.get(name, {}) for name in ("llama", "draw", "gpt2", "pplm"))
    for step in llama.get("steps", [])[:2]:
        name = f"Llama-8B's step at {step['rows']} rows, as a share of the memory bandwidth"
        yield name, step["bytes_per_second"] / llama["copy_bytes_per_second"], 0.7
    if result := llama.get("controls"):
        name = f"The speed with {result['rows']} different controls, as a share of the unsteered"
        yield name, result["unsteered_ms"] / result["steered_ms"], 0.97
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
        ours, peer = parts.get(name, {}).get("traffic"), parts.get(f"{name}-peer", {})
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
