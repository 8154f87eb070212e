"""Script for a Python that has vLLM: checks that its greedy tokens under the bias controls match tiltlm's."""

import json
import os
import tempfile

os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_CPU_KVCACHE_SPACE": "1"}

from vllm import LLM, SamplingParams

from tiltlm import Engine, Request, corpus_from_texts

MODEL = "openai-community/gpt2"
TEXT = "Ciphers need keys. A cipher hides secrets from spies. The lake is calm. Boats cross the lake. Rain falls."
CONTROLS = [
    [{"type": "niwf"}],
    [],
    [{"type": "valence", "target": "negative"}],
    [{"type": "ppmi", "corpus": "notes", "context": "cipher", "min_count": 1, "strength": 6}],
    [{"type": "logit_bias", "bias": {"262": -50}}, {"type": "niwf", "strength": 0.5}],
]


def main(corpus_path):
    engine = Engine(MODEL, dtype="float32", device="cpu")
    corpus_from_texts([TEXT], engine.tokenizer).save(corpus_path)
    engine.register("notes", corpus_path)
    os.environ["TILTLM_ASSETS"] = json.dumps({"notes": corpus_path})
    prompts = ["The lake", "Cryptography is used by", "My first day at the office was " * 7]
    requests = [  # of different lengths, and more than run at once, so that rows move and slots are recycled
        Request(prompts[k % 3], controls=CONTROLS[k % 5], temperature=0, max_tokens=6 + k * 5 % 17) for k in range(15)
    ]
    limits = {"max_model_len": 128, "max_num_seqs": 4, "max_num_batched_tokens": 32, "enable_chunked_prefill": True}
    processors = ["tiltlm.vllm:SteeringLogitsProcessor"]
    llm = LLM(MODEL, dtype="float32", enforce_eager=True, logits_processors=processors, **limits)

    def params(controls, **options):
        extra_args = {"controls": json.dumps(controls)} if controls else None
        return SamplingParams(temperature=0, extra_args=extra_args, **options)

    all_params = [params(CONTROLS[k % 5], max_tokens=request.max_tokens) for k, request in enumerate(requests)]
    outputs = llm.generate([request.prompt for request in requests], all_params)
    assert [list(x.outputs[0].token_ids) for x in outputs] == [x.token_ids for x in engine.generate(requests)]
    try:
        llm.generate("The lake", params([{"type": "pplm", "label": "positive"}]))
    except Exception as error:
        assert "tiltlm serve" in str(error), error
    else:
        raise AssertionError("PPLM was not refused")
    assert llm.generate("The lake", params([{"type": "logit_bias", "bias": {"99999": 1}}]))[0].outputs[0].text == ""
    assert llm.generate("The lake", params([]))[0].outputs[0].text


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(f"{folder}/notes.safetensors")
