"""What a client sees is the same on every backend, or is refused before the reply starts."""

import json
import re
from functools import cache

import jsonschema
import pytest

from tests.support.servers import contents, user

STORY = "Once upon a time, there was a"
END = 2
# llama.cpp keeps its cache in half precision.
CLOSE = 0.03


def complete(server, **fields):
    reply = server.ok(
        "completions", **{"prompt": STORY, "max_tokens": 6, "temperature": 0} | fields
    )
    return reply["choices"][0] | reply["usage"]


@pytest.fixture(scope="package")
def expected(local):
    """The local engine's answer to a function's request, worked out once."""
    return cache(lambda ask: ask(local))


def is_refused(server, kinds, param, route="completions", **fields):
    """Whether this backend is among those that can't, in which case it must say so."""
    if server.kind not in kinds:
        return False
    response = server.post(route, stream=True, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    return True


def greedy(server):
    return complete(server, logprobs=2)


def test_greedy_text_and_its_logprobs(chat, expected):
    ours, theirs = greedy(chat), expected(greedy)
    for field in ("text", "finish_reason", "prompt_tokens", "completion_tokens"):
        assert ours[field] == theirs[field]
    tops = zip(ours["logprobs"]["top_logprobs"], theirs["logprobs"]["top_logprobs"], strict=True)
    for top, same in tops:
        assert top == pytest.approx(same, abs=CLOSE)


def test_a_stream_is_the_whole_reply_in_pieces(chat):
    ask = {"max_tokens": 5, "temperature": 0}
    events = chat.events(messages=user("Name a colour."), **ask)
    assert "".join(contents(events)) == chat.say("Name a colour.", **ask)


def test_stop_strings_and_stop_tokens(chat, expected):
    first, second, third, *_ = expected(greedy)["logprobs"]["tokens"]
    cut = complete(chat, stop=[third[1:]])
    assert (cut["text"], cut["finish_reason"]) == (first + second + third[0], "stop")
    (model, *_) = chat.registry.models.values()
    stopped = complete(chat, stop_token_ids=model.vocabulary.encode(second))
    assert (stopped["text"], stopped["finish_reason"]) == (first, "stop")


def test_min_tokens_and_ignore_eos_outlast_a_model_that_wants_to_stop(chat):
    eager = {"logit_bias": {END: 100}, "max_tokens": 4}
    assert complete(chat, **eager)["completion_tokens"] == 1
    held = complete(chat, **eager, min_tokens=2)
    assert (held["completion_tokens"], held["finish_reason"]) == (3, "stop")
    endless = complete(chat, **eager, ignore_eos=True)
    assert (endless["completion_tokens"], endless["finish_reason"]) == (4, "length")


def test_a_seed_repeats_a_sample_and_replies_differ(chat):
    def sample():
        ask = {"prompt": STORY, "max_tokens": 3, "temperature": 1.5, "seed": 7, "n": 2}
        return [choice["text"] for choice in chat.ok("completions", **ask)["choices"]]

    first = sample()
    assert first == sample()
    assert first[0] != first[1]


def repeating(server, **penalty):
    return complete(server, prompt="one two one two one two one", max_tokens=5, **penalty)["text"]


def counted(server):
    return repeating(server, frequency_penalty=2, presence_penalty=2)


def punished(server):
    return repeating(server, repetition_penalty=2)


def test_penalties(chat, expected):
    assert punished(chat) != expected(repeating)
    if chat.kind != "sglang":  # It counts only the reply.
        assert punished(chat) == expected(punished)
    if not is_refused(chat, ["llama.cpp"], "presence_penalty", prompt="a", presence_penalty=1):
        assert counted(chat) == expected(counted) != expected(repeating)


@pytest.mark.parametrize("options", [["zq"], ["café", "cafè"], ["🦩𠮷", "🦒晴"], ["\b\f/", '"\\]']])
def test_a_guided_choice_comes_back_byte_for_byte(chat, options):
    assert complete(chat, guided_choice=options, max_tokens=20)["text"] in options


def test_a_reply_that_is_cut_inside_a_character_ends_before_it(chat):
    reply = complete(chat, guided_regex="🦩[ab]", max_tokens=2)
    assert (reply["text"], reply["finish_reason"]) == ("", "length")


def test_a_choice_ends_as_soon_as_it_is_determined(chat):
    options = [f"{start} and {'so on and ' * 60}so forth" for start in (" king", " girl")]
    reply = complete(chat, guided_choice=options, max_tokens=300)
    assert reply["text"] in options
    # The tokenizer's own tokens, and no stop token: the model wrote only the first.
    (model, *_) = chat.registry.models.values()
    assert reply["completion_tokens"] == len(model.vocabulary.encode(reply["text"]))


def test_a_repeated_item_is_drawn_again(chat):
    schema = {"type": "array", "items": {"type": "string", "maxLength": 9}, "uniqueItems": True}
    prompt = 'Copy ["red", "red", "red"]: ["red", "red", "red"]\nCopy ["red", "red", "red"]: '
    fields = {"guided_json": schema | {"minItems": 3, "maxItems": 3}, "max_tokens": 40}
    items = json.loads(complete(chat, prompt=prompt, **fields)["text"])
    assert (items[0], len(set(items))) == ("red", 3)


def test_a_schema_a_regex_and_a_grammar(chat):
    fields = {"age": {"type": "integer", "maximum": 99}, "pet": {"enum": ["cat", "dog"]}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    jsonschema.validate(
        json.loads(complete(chat, guided_json=schema, max_tokens=40)["text"]), schema
    )
    assert re.fullmatch(r"\d{2}-[A-C]", complete(chat, guided_regex=r"\d{2}-[A-C]")["text"])
    grammar = 'root ::= two_digits.x\n  | "#" # a comment\ntwo_digits.x ::= [\\^1-3]{2,2}'
    assert re.fullmatch(r"[1-3^]{2}|#", complete(chat, guided_grammar=grammar)["text"])


def filled(server):
    fields = {
        "city": {"enum": ["Paris", "Rome"]},
        "the name of the country in which that city has lain for a good many centuries": {
            "type": "string",
            "maxLength": 12,
        },
        "is_capital": {"type": "boolean"},
    }
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    prompt = "Paris is the capital of France. As JSON: "
    return complete(server, prompt=prompt, guided_json=schema, max_tokens=80)


def jumped_tokens(server):
    counts = re.findall(r"(?m)^\w*jumped_tokens_total\S* (\S+)", server.http.get("/metrics").text)
    return sum(map(float, counts))


def test_forced_text_in_the_middle_is_skipped_and_the_reply_is_the_same(chat, expected):
    theirs, before = expected(filled), jumped_tokens(chat)
    ours = filled(chat)
    for field in ("text", "finish_reason", "prompt_tokens"):
        assert ours[field] == theirs[field]
    # Text that is forced locally, and left to an engine, may be spelled in other tokens.
    assert ours["completion_tokens"] == pytest.approx(theirs["completion_tokens"], abs=1)
    assert jumped_tokens(chat) - before >= 18


def test_a_reply_goes_on_after_a_comma_that_follows_a_split_character(chat):
    grammar = 'root ::= [ab] ("🦩," | "𠮷,") [cd] ", and then " ("x" | "y")'
    reply = complete(chat, guided_grammar=grammar, max_tokens=30)
    assert re.fullmatch("[ab][🦩𠮷],[cd], and then [xy]", reply["text"])


@pytest.mark.parametrize(
    "grammar", ['root ::= root "1" | "2"', 'root ::= "2" ones\nones ::= ones "1" | ""']
)
def test_a_grammar_that_an_engine_cant_read_is_refused(chat, grammar):
    ask = {"guided_grammar": grammar, "max_tokens": 3}
    if not is_refused(chat, ["llama.cpp"], "guided_grammar", prompt=STORY, **ask):
        assert re.fullmatch("21*", complete(chat, **ask)["text"])


def test_a_control_token_cant_spell_constrained_text(chat):
    reply = complete(chat, guided_regex=r"<\|im_start\|>[ab]", logit_bias={1: 100}, max_tokens=20)
    assert reply["text"][:-1] == "<|im_start|>"


def test_logprobs_under_a_constraint_are_raw_or_refused(chat, local):
    ask = {"guided_regex": "🦩!?", "logprobs": 1}
    if not is_refused(chat, ["vllm", "sglang"], "logprobs", prompt=STORY, **ask):
        logprobs = complete(chat, **ask)["logprobs"]
        assert len(logprobs["tokens"]) >= 3
        assert logprobs["token_logprobs"][0] < -8


def test_a_forced_tool_is_called_with_valid_arguments(chat):
    parameters = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}
    tools = [{"type": "function", "function": {"name": "add", "parameters": parameters}}]
    choice = {"type": "function", "function": {"name": "add"}}
    reply = chat.chat("Add.", tools=tools, tool_choice=choice, temperature=0, max_tokens=60)
    (call,) = reply["choices"][0]["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"])["n"] in (1, 2)


def scored(server):
    options = ["no", "not sure", "Paris", "🦩"]
    reply = server.chat("The capital of France?", guided_choice=options, choice_logprobs=True)
    return [each["logprob"] for each in reply["choices"][0]["choice_logprobs"]]


def rare(server):
    options = ["Zulu", "quark", "Kyoto", "yam", "oxide", "Fiji"]
    reply = complete(server, guided_choice=options, choice_logprobs=True)
    return [each["logprob"] for each in reply["choice_logprobs"]]


def test_options_that_are_in_no_list_of_likely_tokens_are_scored(chat, expected):
    assert rare(chat) == pytest.approx(expected(rare), abs=3 * CLOSE)


def test_choice_logprobs(chat, expected):
    assert scored(chat) == pytest.approx(expected(scored), abs=3 * CLOSE)


def budgeted(server):
    ask = {"reasoning_effort": "low", "reasoning_budget": 4, "guided_choice": ["Paris", "Rome"]}
    reply = server.chat("The capital of France?", temperature=0, max_tokens=40, **ask)
    return reply["choices"][0]["message"], reply["usage"]["completion_tokens_details"]


def test_a_thought_within_its_budget_and_then_a_guided_answer(chat, expected):
    message, details = budgeted(chat)
    assert (message, details) == expected(budgeted)
    assert message["reasoning"]
    assert details["reasoning_tokens"] <= 5


def test_counting_penalties_across_a_thought_are_exact_or_refused(chat):
    ask = {"reasoning_effort": "low", "frequency_penalty": 1, "max_tokens": 2}
    engines = ["vllm", "sglang", "llama.cpp"]
    route, messages = "chat/completions", user("Hi")
    if not is_refused(chat, engines, "frequency_penalty", route, messages=messages, **ask):
        assert chat.chat(**ask)["usage"]["completion_tokens"] <= 2


def decided(server):
    questions = {
        "team": {"type": "choice", "criteria": {"billing": None, "shipping": None}},
        "angry": {"type": "noul", "instructions": "Is the customer angry?"},
    }
    answers = server.ok("systemone", state="I paid twice.", questions=questions)["answers"]
    return answers["team"]["probabilities"]["billing"], answers["angry"]["noul"]


def test_decisions(chat, expected):
    assert decided(chat) == pytest.approx(expected(decided), abs=CLOSE)


def test_a_salt_shares_no_cache_or_is_refused(chat):
    if not is_refused(chat, ["llama.cpp"], "cache_salt", prompt="a", cache_salt="x/y"):
        ask = {"prompt": "word " * 150, "max_tokens": 1}
        salts = (f"{id(chat)}/{name}" for name in "aab")
        replies = [complete(chat, **ask, cache_salt=salt) for salt in salts]
        cached = [reply["prompt_tokens_details"]["cached_tokens"] > 0 for reply in replies]
        assert cached == [False, True, False]


def test_a_prompt_that_doesnt_fit_is_refused(chat):
    response = chat.post("completions", prompt="word " * 390, max_tokens=20)
    assert response.json()["error"]["code"] == "context_length_exceeded"


def ranked(server):
    documents = ["Paris is the capital.", "", "A [SEP] B \N{SNOWMAN}", *map(str, range(70))]
    documents.append("Unfathomableness everywhere. " * 150 + "The capital of France is Paris.")
    ask = {"query": "Capital of France?", "documents": documents, "return_margin": True}
    return {each["index"]: each["margin"] for each in server.ok("rerank", **ask)["results"]}


def test_reranking_gives_the_local_margins(reranker, expected):
    ours, theirs = ranked(reranker), dict(expected(ranked))
    # Windows fall elsewhere in a shorter context, and may start in mid-word. Cut, it gets -11.
    assert ours.pop(73) == pytest.approx(theirs.pop(73), abs=1)
    assert ours == pytest.approx(theirs, abs=0.01)


def test_min_tokens_may_fall_inside_a_character(chat):
    reply = complete(chat, prompt="🦩" * 5, min_tokens=1, max_tokens=6)
    assert (reply["text"], reply["finish_reason"]) == ("🦩🦩", "length")
