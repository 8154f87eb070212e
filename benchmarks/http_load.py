"""Starts a real `tiltlm serve`, and sends it load from light clients. A heavy client would take the server's cores."""

import asyncio
import contextlib
import json
import random
import re
import subprocess
import sys
import time
import urllib.request
from collections import Counter

from prometheus_client.parser import text_string_to_metric_families

MALFORMED = [
    b"{",
    b"[]",
    b"\xff\xfe\x00",
    b"[" * 5000,
    b'{"prompt": "\\ud800"}',
    b'{"prompt": 7}',
    b'{"prompt": [[]]}',
    b'{"prompt": "A", "temperature": NaN}',
    b'{"prompt": "A", "max_tokens": 1e99}',
    b'{"prompt": "A", "n": 0}',
    b'{"prompt": "A", "\\udc00": 1}',
    b'{"prompt": "A", "stop": [""]}',
    b'{"prompt": "A", "logit_bias": {"99999999": 1}}',
    b'{"prompt": "A", "controls": [{"type": "niwf", "corpus": "pyproject.toml"}]}',
    b'{"prompt": "A", "controls": [{"type": "pplm", "label": "bored"}]}',
    b'{"prompt": "A", "controls": [7]}',
    b'{"prompt": "A", "tools": [{}]}',
]


@contextlib.contextmanager
def serving(*flags, env=None):
    """Runs `tiltlm serve` with these flags on a free port, and yields the process and the port."""
    command = [sys.executable, "-m", "tiltlm", "serve", "--port", "0", *map(str, flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as process:
        try:
            log = ""
            while not (match := re.search(r"serving on http://127.0.0.1:(\d+)", log)):
                assert (line := process.stderr.readline()), log
                log += line
            yield process, int(match[1])
        finally:
            process.kill()


def raw_post(body, path="/v1/completions"):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nhost: test\r\nconnection: close\r\ncontent-length: {len(body)}\r\n\r\n"
    return head.encode() + body


async def post(port, body, drop=False, path="/v1/completions"):
    """Returns a completion request's status and the rest of its reply. With `drop`, it hangs up at the first token."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(raw_post(body, path))
        status = int((await reader.readline()).split()[1])
        return status, await (reader.readuntil(b"data: ") if drop and status == 200 else reader.read())
    finally:
        writer.transport.abort()


def metrics(port):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    return {" ".join([x.name, *x.labels.values()]): x.value for family in families for x in family.samples}


def until(condition, seconds=120):
    """Polls `condition` until it returns a true value, and returns that."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.01)
    return result


def idle_metrics(port):
    until(lambda: not sum(metrics(port)[f"tiltlm_{name}_samples"] for name in ("running", "queued")))
    return metrics(port)


def mixed_request(number, words, label, pplm_every):
    """Returns a random request's kind and body. Most have a unique bias; `words` occur in the corpus "notes"."""
    rng = random.Random(number)
    if number % 10 == 3:
        return "malformed", MALFORMED[number // 10 % len(MALFORMED)]
    controls = rng.choice(
        [
            [],
            [{"type": "niwf", "k": 1000 + number}],
            [{"type": "ppmi", "corpus": "notes", "context": rng.sample(words, 3), "min_count": 1}],
            [{"type": "valence", "target": "negative"}],
            [{"type": "logit_bias", "bias": {rng.randrange(400): number / 500}}],
            [{"type": "lookahead", "candidates": 3, **label}],
        ]
    )
    if number % pplm_every == 0:
        controls = [{"type": "pplm", "iterations": 1, **label}]
    body = {"prompt": " ".join(rng.sample(words, rng.randint(1, 5))), "controls": controls, "ignore_eos": True}
    if number % 10 == 7:
        return "dropped", body | {"stream": True, "max_tokens": 400}
    settings = {"max_tokens": rng.randint(1, 8), "n": rng.choice([1, 1, 2]), "stream": rng.random() < 0.5}
    return "good", body | settings | rng.choice([{}, {"logprobs": 3}, {"top_k": 5}, {"top_p": 0.9, "stop": "."}])


def soak(port, numbers, words, label, pplm_every=10, clients=32):
    """Sends mixed requests, and counts them by kind and status. A stream that ends in an error counts as a 500."""
    outcomes, pending = Counter(), iter(numbers)

    async def client():
        for number in pending:
            kind, body = mixed_request(number, words, label, pplm_every)
            status, reply = await post(port, body, drop=kind == "dropped")
            outcomes[kind, 500 if status == 200 and b'{"error":' in reply else status] += 1

    async def together():
        await asyncio.gather(*(client() for _ in range(clients)))

    asyncio.run(together())
    return outcomes
