"""What each request field does, on the real server."""

import math
from collections import Counter

import pytest
import torch

from tests.support.models import SMOLLM, load_stock
from tests.support.servers import contents, user

STORY = "Write a story about a cat."
END_OF_TURN = 2


@pytest.fixture(scope="module")
def stock():
    return load_stock(SMOLLM)


def chat_prompt(tokenizer, text):
    return tokenizer.apply_chat_template(user(text), add_generation_prompt=True, return_dict=False)


def test_a_greedy_reply_with_a_penalty_is_that_of_stock_generate(server, tokenizer, stock):
    prompt = chat_prompt(tokenizer, STORY)
    output = stock.generate(torch.tensor([prompt]), max_new_tokens=20, repetition_penalty=1.5)
    reply = server.chat(STORY, temperature=0, max_completion_tokens=20, repeat_penalty=1.5)
    assert reply["choices"][0]["message"]["content"] == tokenizer.decode(output[0, len(prompt) :])
    assert reply["choices"][0]["finish_reason"] == "length"
    assert reply["usage"]["prompt_tokens"] == len(prompt)
    assert reply["usage"]["total_tokens"] == len(prompt) + 20


def test_a_seed_fixes_each_of_n_replies(server):
    def replies(**fields):
        choices = server.chat(STORY, max_tokens=10, temperature=1.2, **fields)["choices"]
        assert [choice["index"] for choice in choices] == list(range(len(choices)))
        return [choice["message"]["content"] for choice in choices]

    three = replies(seed=7, n=3)
    assert len(set(three)) == 3
    assert replies(seed=7, n=3) == three
    assert replies(seed=7) == three[:1]
    assert replies(seed=-7) != three[:1]
    assert replies(seed=-1, n=2) != replies(seed=-1, n=2)


def test_a_stream_has_the_chunks_that_clients_expect(server):
    body = {"messages": user(STORY), "n": 2, "seed": 1, "max_tokens": 5}
    *events, last = server.events(**body, stream_options={"include_usage": True})
    choices = [choice for event in events for choice in event["choices"]]
    assert [c["index"] for c in choices if "role" in c["delta"]] == [0, 1]
    assert all("role" in c["delta"] for c in choices[:2])
    assert sorted(c["index"] for c in choices if c["finish_reason"]) == [0, 1]
    assert not any("usage" in event for event in events)
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 10)
    assert len({event["id"] for event in [*events, last]}) == 1

    counted = server.events(**body, stream_options={"continuous_usage_stats": True})
    counts = [event["usage"]["completion_tokens"] for event in counted]
    assert (counts[0] < 10, counts[-1], counts) == (True, 10, sorted(counts))


def test_logprobs_are_raw_whatever_the_sampling(server, tokenizer, stock):
    row = stock(torch.tensor([chat_prompt(tokenizer, STORY)])).logits[0, -1].log_softmax(-1)
    (forced,) = tokenizer.encode("zebra")[:1]
    reply = server.chat(
        STORY,
        max_tokens=1,
        temperature=0.3,
        logit_bias={forced: 100},
        logprobs=True,
        top_logprobs=3,
    )
    (entry,) = reply["choices"][0]["logprobs"]["content"]
    assert bytes(entry["bytes"]).decode() == entry["token"] == tokenizer.decode(forced)
    assert entry["logprob"] == pytest.approx(row[forced].item(), abs=1e-3)
    top = [each["logprob"] for each in entry["top_logprobs"]]
    assert top == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)


def test_where_a_reply_ends(server, tokenizer):
    def ending(**fields):
        reply = server.chat(temperature=0, max_tokens=6, logit_bias={END_OF_TURN: 100}, **fields)
        return reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]

    assert ending() == (1, "stop")
    assert ending(min_tokens=3) == (4, "stop")
    assert ending(ignore_eos=True) == (6, "length")
    count = {"prompt": "one, two, three,", "temperature": 0, "max_tokens": 12}
    for stop in ({"stop": " five"}, {"stop_token_ids": tokenizer.encode(" five")}):
        choice = server.ok("completions", **count, **stop)["choices"][0]
        assert (choice["text"], choice["finish_reason"]) == (" four,", "stop")


@pytest.mark.parametrize("limit", [{}, {"max_tokens": -1}, {"n_predict": -1}])
def test_no_limit_means_the_rest_of_the_context(server, limit):
    reply = server.ok("completions", prompt=[100] * 1020, ignore_eos=True, **limit)
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (
        1024,
        "length",
    )


def test_the_final_message_can_be_continued(server):
    messages = [*user("Count to ten."), {"role": "assistant", "content": "1, 2, 3, 4,"}]
    reply = server.say(messages=messages, continue_final_message=True, temperature=0, max_tokens=3)
    assert reply == " 5,"


def test_cached_tokens(server):
    def cached(**fields):
        usage = server.chat("Is it cached?", max_tokens=1, **fields)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] / (usage["prompt_tokens"] - 1)

    assert [cached(cache_salt="a", n=3), cached(cache_salt="a"), cached(cache_salt="b")] == [
        0,
        1,
        0,
    ]
    assert cached(cache_salt="a", cache_prompt=False) == 0


def test_completions_of_several_prompts(server, tokenizer):
    prompts = ["The capital of France is", "one, two, three,"]
    common = {"temperature": 0, "max_tokens": 1, "n": 2}
    texts = [f"{prompts[0]} Paris"] * 2 + [f"{prompts[1]} four"] * 2
    for prompt in (prompts, [tokenizer.encode(each) for each in prompts]):
        reply = server.ok("completions", prompt=prompt, echo=True, **common)
        assert [choice["text"] for choice in reply["choices"]] == texts
        assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (11, 4)

    reply = server.ok("completions", prompt=prompts[0], temperature=0, max_tokens=2, logprobs=2)
    table = reply["choices"][0]["logprobs"]
    assert (table["tokens"], table["text_offset"]) == ([" Paris", "."], [0, 6])
    assert [max(top.values()) for top in table["top_logprobs"]] == table["token_logprobs"]


@pytest.mark.parametrize(
    "options", [["zq"], ["café", "cafè"], ["晴", "雨"], ["🦩𠮷"], ["<|im_end|>"], [' "a"\n']]
)
def test_guided_choice_holds_whole_and_streamed(server, options):
    body = {"messages": user("Write a poem"), "guided_choice": options, "seed": 1}
    whole = server.say(**body)
    assert whole in options
    assert "".join(contents(server.events(**body))) == whole


def test_choice_logprobs_are_those_of_the_stock_model(server, tokenizer, stock):
    question, options = "What is the capital of France?", ["Rome", "Paris", "Paris, Texas", "晴"]
    prompt, expected = chat_prompt(tokenizer, question), []
    for option in options:
        tokens = [*tokenizer.encode(option), END_OF_TURN]
        rows = stock(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 :].log_softmax(-1)
        expected.append(rows[range(len(tokens)), tokens].sum().item())

    body = {"guided_choice": options, "choice_logprobs": True, "temperature": 0}
    (choice,) = server.chat(question, **body)["choices"]
    *_, finish = server.events(messages=user(question), **body)

    assert (choice["message"]["content"], choice["finish_reason"]) == ("Paris", "stop")
    for scored in (choice["choice_logprobs"], finish["choices"][0]["choice_logprobs"]):
        assert [entry["choice"] for entry in scored] == options
        assert [entry["logprob"] for entry in scored] == pytest.approx(expected, abs=1e-3)
        probabilities = torch.tensor(expected).softmax(0).tolist()
        assert [entry["probability"] for entry in scored] == pytest.approx(probabilities, abs=1e-3)
        assert math.fsum(entry["probability"] for entry in scored) == pytest.approx(1)


def test_above_temperature_zero_the_choice_is_a_draw(server):
    body = {"guided_choice": ["A", "B", "C"], "choice_logprobs": True, "n": 128, "seed": 0}
    choices = server.chat("Pick A, B or C at random.", **body)["choices"]
    counts = Counter(choice["message"]["content"] for choice in choices)
    assert len(counts) > 1
    for entry in choices[0]["choice_logprobs"]:
        assert counts[entry["choice"]] / 128 == pytest.approx(entry["probability"], abs=0.12)


@pytest.mark.parametrize("scored", [False, True])
def test_a_choice_cut_by_max_tokens_says_so(server, scored):
    reply = server.chat(guided_choice=["a long way to go"], choice_logprobs=scored, max_tokens=2)
    assert reply["choices"][0]["finish_reason"] == "length"


def test_llama_cpp_spellings(server, tokenizer):
    (paris,) = tokenizer.encode(" Paris")
    ask = {"prompt": "The capital of France is", "temperature": 0, "n_predict": 1, "stop": [""]}
    for bias in ({paris: False}, [[paris, -100]]):
        choices = server.ok("completions", **ask, logit_bias=bias, n=2, best_of=2)["choices"]
        assert [choice["text"] for choice in choices] == [" the", " the"]
