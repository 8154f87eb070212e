"""vLLM as a peer, on dummy weights. It has no control, and is spared the tokenizer."""

import importlib.util
import itertools
import os
import sys
import tempfile

import gpu_traffic

OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}


def is_installed():
    return bool(sys.modules.get("vllm") or importlib.util.find_spec("vllm"))


def measure(model, sizes, log):
    """Runs the traffic of the part `llama` through vLLM, with the shape of `model`, which needs no weights."""
    os.environ.update(OFFLINE, VLLM_WORKER_MULTIPROC_METHOD="spawn")  # this process has used CUDA, so it cannot fork
    import vllm
    from vllm.sampling_params import RequestOutputKind

    log.write(version=vllm.__version__)
    settings = {"top_p": gpu_traffic.TOP_P, "ignore_eos": True, "detokenize": False}
    request_ids = map(str, itertools.count())

    def submit(arrival):
        params = vllm.SamplingParams(max_tokens=arrival.tokens, output_kind=RequestOutputKind.DELTA, **settings)
        engine.add_request(request_id := next(request_ids), {"prompt_token_ids": arrival.prompt}, params)
        return request_id

    def step():
        outputs = engine.step() if engine.has_unfinished_requests() else []  # it would wait for an output
        return [(output.request_id, len(output.outputs[0].token_ids)) for output in outputs]

    with tempfile.TemporaryDirectory() as folder:
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(folder)
        with log.stage("loading and warming up"):
            options = {"load_format": "dummy", "skip_tokenizer_init": True, "enable_prefix_caching": False}
            llm = vllm.LLM(folder, dtype=str(model.dtype).removeprefix("torch."), **options)
            engine = llm.llm_engine
        gpu_traffic.time_scenarios(sizes, model.config.vocab_size, lambda x: gpu_traffic.run(x, submit, step), log)
