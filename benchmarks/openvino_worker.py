"""Times OpenVINO GenAI, and answers as llama_cpp_driver.cpp does. It runs in the environment that has that package.

Arguments: MODEL THREADS ROWS CONTEXT KV_TYPE GROUP_SIZE.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import openvino
import openvino_genai

TOP_K = 50


def main(model, threads, rows, context, kv_type, group_size):
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.cache_size, scheduler.max_num_batched_tokens, scheduler.enable_prefix_caching = 1, 512, True
    properties = {"INFERENCE_NUM_THREADS": int(threads), "KV_CACHE_PRECISION": kv_type}
    properties |= {"DYNAMIC_QUANTIZATION_GROUP_SIZE": int(group_size), "ENABLE_HYPER_THREADING": True}
    pipeline = openvino_genai.ContinuousBatchingPipeline(model, scheduler, "CPU", properties)
    vocab, random = json.loads(Path(model, "config.json").read_text())["vocab_size"], np.random.default_rng(0)
    sampling = {"do_sample": True, "top_k": TOP_K, "ignore_eos": True}

    def start(prompts, tokens):
        """Adds a request for each prompt, and steps until each has its first token."""
        config = openvino_genai.GenerationConfig(max_new_tokens=tokens, **sampling)
        handles = [pipeline.add_request(i, openvino.Tensor(x[None].copy()), config) for i, x in enumerate(prompts)]
        while not all(handle.can_read() for handle in handles):
            pipeline.step()
        return handles

    prompts = None
    for command, count in map(str.split, sys.stdin):
        if command == "prefill":
            prompts, started = random.integers(vocab, size=(int(rows), int(count))), time.perf_counter()
            handles = start(prompts, 1)
        else:  # the prompts are in the prefix cache
            handles, started = start(prompts, 1 + int(count)), time.perf_counter()
        while pipeline.has_non_finished_requests():
            pipeline.step()
        print("seconds", time.perf_counter() - started, flush=True)
        del handles


if __name__ == "__main__":
    main(*sys.argv[1:])
