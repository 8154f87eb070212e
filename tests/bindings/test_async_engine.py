import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

import tiny
from served import GATES, LONG
from tiltlm import NIWF, AsyncEngine, RequestError


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


def test_it_gives_what_the_engine_gives(model_folder):
    fields = {"seed": 4, "n": 2, "controls": [NIWF()]}
    right = tiny.engine().generate(["The lake", "A cipher"], **fields)

    async def main():
        async with AsyncEngine(model_folder, dtype="float32", device="cpu") as engine:
            assert await engine.generate(["The lake", "A cipher"], **fields) == right
            chunks = [chunk async for chunk in engine.stream("The lake", **fields)]
            assert "".join(chunk.text for chunk in chunks if chunk.index == 1) == right[1].text
            with pytest.raises(RequestError, match="positions"):
                await engine.generate("The", max_tokens=5000)
            assert [bool(x.error) for x in await engine.generate(["The", [10**6]])] == [False, True]
        with pytest.raises(RequestError, match="closed"):
            await engine.generate("The")

    asyncio.run(main())


@pytest.mark.parametrize("way", ["generate", "stream", "break", "close"])
def test_leaving_frees_the_request(way):
    async def use(engine):
        if way in ("generate", "close"):
            return await engine.generate(n=3, **LONG)
        async for _ in engine.stream(n=3, **LONG):
            if way == "break":
                break

    async def main():
        engine = AsyncEngine(tiny.engine(max_batch=2))
        task = asyncio.create_task(use(engine))
        await until(lambda: engine.stats().generated_tokens)
        if way == "close":
            await engine.close()
            with pytest.raises(RequestError, match="closed"):
                await task
            return
        task.cancel()
        await until(lambda: not engine.stats().running)
        stats = engine.stats()
        assert (stats.waiting, stats.cache_bytes_used) == (0, 0) and stats.generated_tokens < 1000

    GATES["step"].clear()
    asyncio.run(main())


def test_several_event_loops_share_it():
    engine, alone = AsyncEngine(tiny.engine()), tiny.engine()
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda seed: asyncio.run(engine.generate("The", seed=seed)), range(12)))
    assert together == [alone.generate("The", seed=seed) for seed in range(12)]
