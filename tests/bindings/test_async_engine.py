"""Tests of `AsyncEngine`: parity with `Engine`, cancellation and several event loops."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

import tiny
from live_server import GATES, LONG_REQUEST
from tiltlm import NIWF, AsyncEngine, RequestError


async def wait_until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


def test_async_results_match_the_sync_engine(model_folder):
    fields = {"seed": 4, "n": 2, "controls": [NIWF()]}
    expected = tiny.engine().generate(["The lake", "A cipher"], **fields)

    async def main():
        async with AsyncEngine(model_folder, dtype="float32", device="cpu") as engine:
            assert await engine.generate(["The lake", "A cipher"], **fields) == expected
            chunks = [chunk async for chunk in engine.stream("The lake", **fields)]
            assert "".join(chunk.text for chunk in chunks if chunk.index == 1) == expected[1].text
            with pytest.raises(RequestError, match="positions"):
                await engine.generate("The", max_tokens=5000)
            assert [bool(result.error) for result in await engine.generate(["The", [10**6]])] == [False, True]
        with pytest.raises(RequestError, match="closed"):
            await engine.generate("The")

    asyncio.run(main())


@pytest.mark.parametrize("exit_path", ["generate", "stream", "break", "close"])
def test_cancelling_or_closing_frees_the_request(exit_path):
    async def consume(engine):
        if exit_path in ("generate", "close"):
            return await engine.generate(n=3, **LONG_REQUEST)
        async for _ in engine.stream(n=3, **LONG_REQUEST):
            if exit_path == "break":
                break

    async def main():
        engine = AsyncEngine(tiny.engine(max_batch=2))
        task = asyncio.create_task(consume(engine))
        await wait_until(lambda: engine.stats().generated_tokens)
        if exit_path == "close":
            await engine.close()
            with pytest.raises(RequestError, match="closed"):
                await task
            return
        task.cancel()
        await wait_until(lambda: not engine.stats().running)
        stats = engine.stats()
        assert (stats.waiting, stats.cache_bytes_used) == (0, 0) and stats.generated_tokens < 1000

    GATES["step"].clear()
    asyncio.run(main())


def test_several_event_loops_share_one_engine():
    engine, sync_engine = AsyncEngine(tiny.engine()), tiny.engine()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda seed: asyncio.run(engine.generate("The", seed=seed)), range(12)))
    assert results == [sync_engine.generate("The", seed=seed) for seed in range(12)]
