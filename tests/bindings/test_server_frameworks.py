"""Agent frameworks, with their default settings, against a real server. They need the `test-clients` extra."""

import asyncio
import json
import socket

import pytest

import shop
from live_server import run_server
from shop import ANSWER, QUESTION, STATUS

pytestmark = pytest.mark.slow
whole_and_streamed = pytest.mark.parametrize("stream", [False, True])
OFFLINE = {  # turns off tracing, update checks and downloads
    "OPENAI_AGENTS_DISABLE_TRACING": "true",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_MODE": "PRODUCTION",  # or it loads any .env file
}
LONG_CHAT = [{"role": "user", "content": "lake " * 20_000}]


@pytest.fixture(scope="module")
def server():
    with run_server(shop.engine()) as running:
        yield running


@pytest.fixture(autouse=True)
def environment(server, monkeypatch):
    """Points every client at the server as a user would, and fails a test that looks up any other host."""
    settings = OFFLINE | {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": "none", "NO_PROXY": "*"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("OPENAI_API_BASE", raising=False)  # which LangChain would prefer
    other_hosts, getaddrinfo = [], socket.getaddrinfo

    def only_loopback(host, *args, **kwargs):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            other_hosts.append(host)
            raise socket.gaierror(f"{host} is not the test's server")
        return getaddrinfo(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    yield
    assert other_hosts == []


@pytest.fixture(scope="module")
def loop():
    """One event loop for all the tests, since the frameworks keep connections in global pools."""
    with asyncio.Runner() as runner:
        yield runner


@pytest.fixture
def look_up():
    """The tool, which must be called once, with the order that the question names."""
    orders = []

    def look_up(order: int) -> str:
        """Finds an order."""
        orders.append(order)
        return STATUS

    yield look_up
    assert orders == [17]


@pytest.fixture
def litellm(monkeypatch):
    import litellm

    monkeypatch.setattr(litellm, "disable_hf_tokenizer_download", True)
    return litellm


@whole_and_streamed
@pytest.mark.parametrize("api", ["default", "chat"])
def test_the_openai_agents_sdk(loop, look_up, api, stream):
    import agents
    import openai

    async def run():
        model = "tiny" if api == "default" else agents.OpenAIChatCompletionsModel("tiny", openai.AsyncOpenAI())
        agent = agents.Agent("shop", instructions="Be brief.", model=model, tools=[agents.function_tool(look_up)])
        if not stream:
            return (await agents.Runner.run(agent, QUESTION)).final_output
        result = agents.Runner.run_streamed(agent, QUESTION)
        events = [event.data async for event in result.stream_events() if event.type == "raw_response_event"]
        assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == ANSWER
        return result.final_output

    assert loop.run(run()) == ANSWER


@whole_and_streamed
@pytest.mark.parametrize("model", ["openai:tiny", "openai-chat:tiny"])
def test_pydantic_ai(loop, look_up, model, stream):
    import pydantic_ai

    async def run():
        agent = pydantic_ai.Agent(model, instructions="Be brief.", tools=[look_up])
        if not stream:
            return (await agent.run(QUESTION)).output
        async with agent.run_stream(QUESTION) as result:
            return await result.get_output()

    assert loop.run(run()) == ANSWER


@whole_and_streamed
@pytest.mark.parametrize("options", [{}, {"use_responses_api": True}])
def test_langchain(look_up, options, stream):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    agent = create_agent(ChatOpenAI(model="tiny", **options), [look_up], system_prompt="Be brief.")
    state = {"messages": [{"role": "user", "content": QUESTION}]}
    if stream:
        texts = [x.text for x, _ in agent.stream(state, stream_mode="messages") if x.type == "AIMessageChunk"]
        assert "".join(texts) == ANSWER
    else:
        assert agent.invoke(state)["messages"][-1].text == ANSWER


@whole_and_streamed
def test_litellm(litellm, look_up, stream):
    messages = [{"role": "user", "content": QUESTION}]

    def reply():
        tools = [{"type": "function", "function": shop.FUNCTION}]
        response = litellm.completion("openai/tiny", messages, tools=tools, stream=stream)
        return (litellm.stream_chunk_builder(list(response)) if stream else response).choices[0].message

    messages.append(message := reply())
    [call] = message.tool_calls
    result = look_up(**json.loads(call.function.arguments))
    messages.append({"role": "tool", "tool_call_id": call.id, "name": call.function.name, "content": result})
    assert (message.reasoning_content, reply().content) == (shop.THOUGHT, ANSWER)


@pytest.mark.parametrize("options", [{}, {"use_responses_api": True}])
def test_langchain_sees_a_context_overflow(options):
    from langchain_core.exceptions import ContextOverflowError
    from langchain_openai import ChatOpenAI

    with pytest.raises(ContextOverflowError):
        ChatOpenAI(model="tiny", **options).invoke(LONG_CHAT)


def test_litellm_sees_a_context_overflow(litellm):
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion("openai/tiny", LONG_CHAT)
