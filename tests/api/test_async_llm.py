import asyncio
import inspect
import threading

import pytest

from tokenrail import LLM, AsyncLLM, Regex, RequestError, pacing

DIGITS, ENDLESS = Regex(r"\d{9}"), {"constraint": Regex(r"\d{1000}"), "n": 200}
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def llm(tiny_folder):
    return AsyncLLM.from_config({"model": tiny_folder, "max_batch_size": 2})


def test_it_has_the_arguments_and_methods_of_llm():
    def parameters(owner):
        names = [name for name in dir(owner) if not name.startswith("_")]
        return {n: inspect.signature(getattr(owner, n)).parameters for n in [*names, "__init__"]}

    assert parameters(AsyncLLM) == parameters(LLM)


def test_each_method_answers_as_llm_does(llm, tiny):
    options = {"constraint": DIGITS, "seed": 1, "n": 2}

    async def streamed():
        return [piece async for piece in llm.stream(HELLO, constraint=DIGITS, seed=1)]

    async def ask():
        await llm.reset_prefix_cache()
        calls = [llm.generate(["a", "b"], **options), llm.chat(HELLO, **options), llm.generate([])]
        return await asyncio.gather(*calls, llm.score("a", ["b", "c d"]), streamed())

    *results, pieces = asyncio.run(ask())
    expected = [tiny.generate(["a", "b"], **options), tiny.chat(HELLO, **options), []]
    assert results == [*expected, tiny.score("a", ["b", "c d"])]
    assert "".join(piece.text for piece in pieces) == expected[1][0].outputs[0].text
    with pytest.raises(RequestError, match="prompt is empty"):
        asyncio.run(llm.generate(""))


@pytest.mark.parametrize("is_streamed", [False, True])
def test_cancelling_a_task_frees_its_place(is_streamed, llm):
    async def endless():
        if not is_streamed:
            await llm.generate("x", **ENDLESS)
        async for _ in llm.stream("x", **ENDLESS):
            pass

    async def cancel():
        task = asyncio.create_task(endless())
        while not llm._engine.running:
            await asyncio.sleep(0.001)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        passes = llm._engine.passes
        await llm.reset_prefix_cache()
        assert llm._engine.running == [] and llm._engine.passes <= passes + 1

    asyncio.run(cancel())


def test_a_slow_start_blocks_neither_the_loop_nor_others_and_can_be_cancelled(llm):
    left = threading.Semaphore(0)

    def prompts():
        try:
            while True:
                pacing.checkpoint()
        finally:
            left.release()
        yield

    async def ask():
        slow = [asyncio.create_task(llm.generate(prompts())) for _ in range(40)]
        (result,) = await llm.generate("x", constraint=DIGITS)
        assert result.outputs[0].valid and not any(task.done() for task in slow)

    asyncio.run(ask())
    assert all(left.acquire(timeout=30) for _ in range(40))
