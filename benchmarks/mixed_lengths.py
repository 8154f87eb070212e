"""One prompt of 900 tokens and 255 of 10. Each way to run them has a process of its own, for its peak memory."""

import functools

from tiltlm import Engine
from tiltlm.bench.memory import forget_peak, peak_bytes
from tiltlm.bench.workload import Workload


@functools.cache
def engine():
    return Engine("openai-community/gpt2", max_batch=256, prefix_cache=False)


def run(together):
    long, short = (Workload(rows, tokens, 16).requests(engine()) for rows, tokens in ((1, 900), (255, 10)))
    for requests in [long + short] if together else [long, short]:
        assert all(len(completion.token_ids) == 16 for completion in engine().generate(requests))


def memory_growth(together):
    engine().generate("The", max_tokens=2)
    forget_peak(engine().device)
    idle = peak_bytes(engine().device)
    run(together)
    return peak_bytes(engine().device) - idle
