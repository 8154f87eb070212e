"""Controls act on a chat's answer, and leave its reasoning and its tool calls alone."""

import json

import jsonschema
import pytest
import torch

import tiny
from faults import check_blocks
from scripted import chat_engine, chat_tokenizer, follow_script
from tiltlm import PPLM, Ban, Constraint, Engine, Guidance, LogitBias, Lookahead, Request, Steer, Valence
from tiltlm.engine import core_of
from vector_hooks import decoder_layers, steering_hooks

TOKENIZER, HEAD_TARGET = chat_tokenizer("hermes"), {"head": tiny.head(), "label": "positive"}
THINKING = f"<think>{tiny.TEXT[:400]}</think>\n\n"
CALL = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
CLOCK = {"type": "function", "function": {"name": "clock"}}
ASKED = {"messages": [{"role": "user", "content": "Is the lake calm?"}], "seed": 0, "max_tokens": 300, "logprobs": 0}
STEER, BIAS = Steer(tiny.vector(), strength=0.8), LogitBias({40: 3.0, 41: -2.0})
MODELS = {"fast": ("llama", {}), "hybrid": ("qwen3_5_text", tiny.QWEN3_5), "general": ("opt", {"ffn_dim": 16})}


def encode(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def make_engine(script, kind="fast", **options):
    return follow_script(chat_engine("hermes", *MODELS[kind], **options), lambda prompt: script)


def record_logits(engine):
    """Returns a dict that gets the model's own logits for each output position, from the last time that it ran."""
    core, execute, logits = core_of(engine), core_of(engine).runner.execute, {}

    def recording(schedule, last_token_ids):
        if output := execute(schedule, last_token_ids):
            logits[int(core.batch.num_output_tokens(output.slots[0]))] = output.logits.values[
                0, : len(TOKENIZER)
            ].clone()
        return output

    core.runner.execute, core.captures_sampling = recording, False
    return logits


@torch.no_grad()
def reference_logits(model, prompt, output, steered_from):
    """Each output token's logits, with `STEER` acting from the one before output token `steered_from`, if any."""
    controls = [] if steered_from is None else [STEER]
    with steering_hooks(decoder_layers(model), controls, len(prompt) + (steered_from or 0)):
        return tiny.output_logits(model, prompt, output)


@pytest.mark.parametrize("steer_reasoning", [False, True])
@pytest.mark.parametrize(
    ("kind", "options", "async_scheduling"),
    [
        ("fast", {}, False),
        ("fast", {"prefix_cache": False}, True),
        ("hybrid", {}, False),
        ("hybrid", {}, True),
        ("general", {}, False),
    ],
    ids=str,
)
def test_a_vector_steers_the_answer_and_leaves_no_trace_in_the_call(kind, options, async_scheduling, steer_reasoning):
    model = tiny.model(MODELS[kind][0], **MODELS[kind][1], vocab_size=len(TOKENIZER))
    engine = Engine.from_model(model, TOKENIZER, **options)
    core_of(engine).async_scheduling, logits = async_scheduling, record_logits(engine)
    follow_script(engine, lambda prompt: [THINKING, "The lake is calm.", CALL])
    [reply] = engine.generate(**ASKED, tools=[CLOCK], controls=[STEER], steer_reasoning=steer_reasoning)
    assert (reply.text, len(reply.tool_calls)) == ("The lake is calm.", 1)
    prompt, output, answer = encode(reply.prompt), reply.token_ids, len(encode(THINKING))
    call = output.index(*encode("<tool_call>")) + 1
    steered = reference_logits(model, prompt, output, 0 if steer_reasoning else answer)
    expected = torch.cat([steered[:call], reference_logits(model, prompt, output, None)[call:]])
    torch.testing.assert_close(torch.stack([logits[i] for i in range(len(output))]), expected, rtol=0, atol=3e-4)
    assert engine.stats().generated_tokens == len(output) and not engine.stats().cache_bytes_used
    check_blocks(engine)


@pytest.mark.parametrize(("kind", "prefix_cache"), [("fast", True), ("fast", False), ("hybrid", True)])
def test_a_new_phase_does_not_run_the_reasoning_again(kind, prefix_cache):
    engine = make_engine([THINKING, "The lake"], kind, prefix_cache=prefix_cache)
    runner, counts, execute = core_of(engine).runner, [], core_of(engine).runner.execute
    core_of(engine).captures_sampling = False
    runner.execute = lambda schedule, ids: counts.append(int(schedule.query_lens.sum())) or execute(schedule, ids)
    [reply] = engine.generate(**ASKED, tools=[CLOCK], controls=[STEER])
    assert (
        sum(counts)
        <= reply.prompt_tokens + len(reply.token_ids) + 3 * 17
        < reply.prompt_tokens + 2 * len(reply.token_ids)
    )


CONTROLS = {
    "bias": [BIAS, Ban(["the", "a"])],
    "vector": [STEER],
    "step": [tiny.NoTokenTwice()],
    "look-ahead": [Lookahead(**HEAD_TARGET, candidates=3)],
    "pplm": [PPLM(**HEAD_TARGET, iterations=1, step_size=0.3)],
    "guidance": [Guidance("A cipher", 2.0)],
}


@pytest.mark.parametrize("name", CONTROLS)
def test_every_kind_of_control_changes_the_answer_alone(name):
    free = [None] * 8  # tokens that the model chooses
    engine, fields = make_engine(["<think>", *free, "</think>", *free]), ASKED | {"top_k": 20, "n": 2}
    plain, steered = engine.generate(**fields), engine.generate(**fields, controls=CONTROLS[name], trace=name == "pplm")
    for x, y in zip(plain, steered, strict=True):
        assert x.token_ids[:10] == y.token_ids[:10] and x.reasoning == y.reasoning
        assert x.token_logprobs[:10] == pytest.approx(y.token_logprobs[:10], abs=1e-4)
    assert [x.token_logprobs[10:18] for x in plain] != [
        pytest.approx(y.token_logprobs[10:18], abs=1e-3) for y in steered
    ]
    assert json.dumps(steered[0].to_dict())
    throughout = engine.generate(**fields, controls=CONTROLS[name], steer_reasoning=True)
    assert [x.token_logprobs[1:9] for x in plain] != [
        pytest.approx(y.token_logprobs[1:9], abs=1e-3) for y in throughout
    ]


@pytest.mark.parametrize("name", CONTROLS)
def test_a_forced_call_has_the_same_tokens_under_any_control(name):
    parameters = {"properties": {"id": {"type": "string", "pattern": "^[a-z0-9]{8}$"}}, "required": ["id"]}
    tools = [{"type": "function", "function": {"name": "order", "parameters": parameters}}]
    engine, fields = (
        chat_engine("hermes"),
        ASKED | {"tools": tools, "tool_choice": "required", "n": 3, "parallel_tool_calls": False},
    )
    plain, steered = engine.generate(**fields), engine.generate(**fields, controls=CONTROLS[name])
    assert [x.token_ids for x in plain] == [x.token_ids for x in steered]
    assert len({x.tool_calls[0]["function"]["arguments"] for x in plain}) == 3


def test_no_control_can_talk_the_model_out_of_a_call_but_the_answers_first_token_is_steered():
    controls, fields = [LogitBias({40: 1000.0})], ASKED | {"tools": [CLOCK], "max_tokens": 60}
    [called] = make_engine([CALL]).generate(**fields, controls=controls)
    [answered] = make_engine(["The lake"]).generate(**fields, controls=controls)
    assert called.tool_calls and answered.token_ids == [40] * 60


@pytest.mark.parametrize(
    ("name", "script"),
    [
        ("hermes", ["<think>Hm</think>"]),
        ("hermes in pieces", ["<think>Hm</think>"]),
        ("qwen3.5", ["Hm</think>"]),
        ("harmony", ["<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>"]),
    ],
)
@pytest.mark.parametrize("tools", [[], [CLOCK]], ids=["no tools", "tools"])
def test_a_constraint_begins_after_the_reasoning(name, script, tools):
    engine = follow_script(chat_engine(name), lambda prompt: [*script, "<toy"])
    chunks = list(engine.stream(**ASKED, tools=tools, controls=[Constraint(regex=" ?(yes|no)")]))
    reply = chunks[-1].completion
    assert (reply.reasoning, reply.text.strip() in ("yes", "no"), reply.finish_reason) == ("Hm", True, "stop")
    assert [token for chunk in chunks for token in chunk.token_ids] == reply.token_ids
    assert "".join(chunk.text for chunk in chunks) == reply.text and len(reply.token_logprobs) == len(reply.token_ids)


def test_with_tools_and_a_response_format_the_model_may_still_call():
    [reply] = make_engine([CALL]).generate(**ASKED, tools=[CLOCK], response_format={"type": "json_object"})
    assert reply.tool_calls and not reply.text


def test_a_constraints_first_token_is_drawn_without_regard_to_the_dropped_one():
    """Half of the unconstrained first tokens are <think>. The others must still be evenly split by the constraint."""
    engine, (think, a, b) = chat_engine("hermes"), (encode(text)[0] for text in ("<think>", "a", "b"))
    runner, execute = core_of(engine).runner, core_of(engine).runner.execute

    def fixed_logits(schedule, last_token_ids):
        output = execute(schedule, last_token_ids)
        output.logits.values.fill_(-30)[:, [think, a, b]] = torch.tensor([0.5, 0.25, 0.25]).log()
        return output

    runner.execute, core_of(engine).captures_sampling = fixed_logits, False
    replies = engine.generate(**ASKED | {"n": 200, "max_tokens": 1}, controls=[Constraint(choices=["a", "b"])])
    counts = [sum(reply.token_ids == [token] for reply in replies) for token in (think, a, b)]
    assert counts == pytest.approx([100, 50, 50], abs=22)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["fast", "hybrid"])
@pytest.mark.parametrize("async_scheduling", [False, True])
def test_phases_give_the_same_tokens_in_a_crowd_that_is_preempted(kind, async_scheduling):
    script = ["<think>", *[None] * 20, "</think>", *[None] * 20, "<tool_call>"]
    strict = {"type": "function", "function": {"name": "clock", "strict": True}}
    names = [name for name in CONTROLS if name != "pplm" or kind == "fast"]
    fields = ASKED | {"tools": [strict], "n": 4, "parallel_tool_calls": False, "max_tokens": 90}
    requests = [Request(**fields | {"seed": seed}, controls=CONTROLS[name]) for seed, name in enumerate(names)]
    alone = make_engine(script, kind)
    expected = [x.token_ids for request in requests for x in alone.generate(request)]
    needed = max(core_of(alone).scheduler.bytes_needed(core_of(alone).prepare(x), 90) for x in requests)
    engine = make_engine(script, kind, cache_memory=int(1.05 * needed))
    core_of(engine).async_scheduling = async_scheduling
    assert [x.token_ids for x in engine.generate(requests)] == expected
    assert engine.stats().preemptions
    check_blocks(engine)


@pytest.mark.checkpoint
def test_a_real_models_forced_calls_are_valid_and_unbent_by_strong_steering():
    properties = {"order_id": {"type": "string", "maxLength": 12}, "action": {"enum": ["track", "cancel"]}}
    parameters = {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }
    tools = [{"type": "function", "function": {"name": "handle_order", "parameters": parameters}}]
    engine, questions = (
        Engine("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32"),
        ["Where is order {}?", "Cancel order {}."],
    )
    controls = [Steer("sentiment", strength=3), Valence("positive", strength=8), Ban(["track", "7"])]

    def run(controls, **fields):
        turns = [[{"role": "user", "content": questions[i % 2].format(f"A{1000 + 37 * i}")}] for i in range(100)]
        return engine.generate([Request(messages=x, seed=i, controls=controls, **fields) for i, x in enumerate(turns)])

    forced = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 80}
    plain, steered = run([], **forced), run(controls, **forced)
    for reply in steered:
        [call] = reply.tool_calls
        jsonschema.validate(json.loads(call["function"]["arguments"]), parameters)
    assert [x.token_ids for x in plain] == [x.token_ids for x in steered]
    print(*(x.tool_calls[0]["function"]["arguments"] for x in steered[:6]), sep="\n")
    answers = zip(run([], max_tokens=6), run(controls, max_tokens=6), strict=True)
    assert sum(x.token_ids != y.token_ids for x, y in answers) > 90  # the same controls do bend an answer
