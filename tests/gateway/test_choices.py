"""A choice is made by the probabilities of whole options, and scores no more than it must."""

import math
import random
from collections import Counter
from itertools import product

import pytest

from backends.base import Branch, BranchScores, Sampling
from gateway.chat.choices import choose, distribution, search
from gateway.chat.option_tree import MOST_POSITIONS, OptionTree
from gateway.chat.service import chat
from schemas.chat import ChatRequest
from tests.support.scripted import language_model
from tests.support.servers import contents, user

END = 0
GREEDY = Sampling(temperature=0)
CAPITAL = "What is the capital of France?"
CITIES = ["The Hague", "Paris", "Rome"]


class Model:
    """Scores a token after a stem with `logprob`, and records the positions of each call."""

    def __init__(self, logprob):
        self.logprob, self.calls = logprob, []

    def tree(self, options):
        return OptionTree(Branch([-1], options), self._score)

    def scores(self, stem, tokens):
        return [self.logprob((*stem, *tokens[:at]), token) for at, token in enumerate(tokens)]

    async def _score(self, branches):
        asked = [(each.context[1:], each.continuations) for each in branches]
        self.calls.append(
            {(*stem, *one[:at]) for stem, many in asked for one in many for at in range(len(one))}
        )
        return [BranchScores([self.scores(stem, one) for one in many], 0) for stem, many in asked]


@pytest.mark.parametrize(
    ("temperature", "share"), [(0, 1), (1e-9, 1), (0.5, 0.9), (1, 0.75), (50, 0.5)]
)
def test_a_scored_choice_is_drawn_at_the_temperature(temperature, share):
    scored = distribution(["a", "b"], [[math.log(0.1)], [math.log(0.6), math.log(0.5)]])
    picks = [choose(scored, temperature, seed) for seed in range(2000)]
    assert sum(picks) / len(picks) == pytest.approx(share, abs=0.03)


@pytest.mark.parametrize("seed", range(40))
async def test_the_search_finds_what_scoring_everything_would(seed):
    source = random.Random(seed)
    model = Model(lambda *step: -random.Random(hash((seed, step))).expovariate(0.3))
    stems = {tuple(source.choices(range(1, 5), k=source.randrange(6))) for _ in range(seed + 2)}
    options = [[*stem, END] for stem in stems]
    tree = model.tree(options)
    pick = await search(tree, GREEDY)
    assert options[pick] == max(options, key=lambda each: sum(model.scores((), each)))
    assert tree.token_logprobs(pick) == model.scores((), options[pick])
    assert max(Counter(position for call in model.calls for position in call).values()) == 1


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [1, 2, 3, 4]),
        ({"temperature": 0.5}, [1, 4, 9, 16]),
        ({"temperature": 2}, [1, 2**0.5, 3**0.5, 2]),
        ({"top_k": 2}, [0, 0, 3, 4]),
        ({"top_k": 1}, [0, 0, 0, 4]),
        ({"top_p": 0.8}, [0, 2, 3, 4]),
        ({"min_p": 0.4, "temperature": 0.5}, [0, 0, 9, 16]),
    ],
)
async def test_a_draw_follows_the_whole_probabilities(settings, weights):
    # The likeliest first token starts the least likely option.
    firsts = {1: 0.5, 2: 0.1, 3: 0.15, 4: 0.2}
    ends = {1: 0.02, 2: 0.2, 3: 0.2, 4: 0.2}

    def logprob(stem, token):
        return math.log(firsts[token] if not stem else ends[stem[0]] if token == END else 1)

    options = [[first, 9, END] for first in firsts]
    draws = (Sampling(seed=seed, **settings) for seed in range(2000))
    counts = Counter([await search(Model(logprob).tree(options), each) for each in draws])
    assert set(counts) == {at for at, weight in enumerate(weights) if weight}
    expected = [weight / sum(weights) for weight in weights]
    assert [counts[at] / 2000 for at in range(4)] == pytest.approx(expected, abs=0.035)


MANY = [[*stem, END] for stem in product(range(1, 11), repeat=3)]


@pytest.mark.parametrize(
    ("options", "positions"), [([[1, END], [7, END]], [3]), ([[7, 7, 7, END], *MANY[:99]], [1, 3])]
)
async def test_a_clear_case_costs_little(options, positions):
    model = Model(lambda _, token: -0.1 if token in (7, END) else -9)
    assert options[await search(model.tree(options), GREEDY)][0] == 7
    assert list(map(len, model.calls)) == positions


async def test_a_thousand_options_that_are_all_unlikely_take_bounded_work():
    model = Model(lambda stem, token: -30 if token == END else -3)
    tree = model.tree(MANY)
    assert tree.token_logprobs(await search(tree, GREEDY)) == [-3, -3, -3, -30]
    assert len(model.calls) <= 8
    assert sum(map(len, model.calls)) <= MOST_POSITIONS + 4


@pytest.mark.parametrize(
    ("fields", "is_whole"),
    [
        ({}, True),
        ({"top_p": 0.5, "repetition_penalty": 1}, True),
        ({"logit_bias": {5: 1}}, False),
        ({"presence_penalty": 1}, False),
        ({"frequency_penalty": 1}, False),
        ({"repetition_penalty": 1.1}, False),
        ({"guided_choice": ["a", "a"]}, False),
    ],
)
async def test_what_a_request_sets_for_single_tokens_leaves_the_choice_to_a_grammar(
    tokenizer, fields, is_whole
):
    model = language_model(tokenizer, defaults=Sampling(top_k=20, repetition_penalty=1.1))
    request = ChatRequest.model_validate({"messages": user("Hi"), "guided_choice": CITIES} | fields)
    (plan,) = (await chat(model, request))._plans
    assert (plan.scoring is not None, plan.generation.grammar is None) == (is_whole, is_whole)


def test_the_likeliest_option_wins_over_the_likeliest_first_token(server, tokenizer):
    ask = {"guided_choice": CITIES, "temperature": 0}
    assert server.say(CAPITAL, **ask) == "Paris"
    assert "".join(contents(server.events(messages=user(CAPITAL), **ask))) == "Paris"
    # A bias is for tokens, so here the first one decides.
    assert server.say(CAPITAL, **ask, logit_bias={tokenizer.encode("The")[0]: 9}) == "The Hague"


def test_logprobs_are_those_of_decoding_and_leave_the_pick_alone(server):
    ask = {"guided_choice": ["The Hague", "Paris, France"], "temperature": 0, "logprobs": True}
    (choice,) = server.chat(CAPITAL, **ask, top_logprobs=2)["choices"]
    text = choice["message"]["content"]
    (decoded,) = server.chat(CAPITAL, **ask | {"guided_choice": [text]}, top_logprobs=2)["choices"]
    assert text == server.say(CAPITAL, **ask)
    pairs = zip(choice["logprobs"]["content"], decoded["logprobs"]["content"], strict=True)
    for ours, theirs in pairs:
        assert ours["logprob"] == pytest.approx(theirs["logprob"], abs=1e-3)
        tops = ([each["token"] for each in one["top_logprobs"]] for one in (ours, theirs))
        assert next(tops) == next(tops)


def test_a_seed_gives_the_same_draws_whatever_n_is(server):
    ask = {"guided_choice": ["A", "B", "C", "D or E"], "temperature": 3, "seed": 5}
    draws = [each["message"]["content"] for each in server.chat(**ask, n=16)["choices"]]
    assert len(set(draws)) > 1
    assert server.say(**ask) == draws[0]


def test_an_option_may_outlast_max_tokens_or_the_context(server):
    ask = {"guided_choice": ["Paris", "Rome and " * 600], "temperature": 0}
    assert server.say(CAPITAL, **ask) == "Paris"
    (cut,) = server.chat(guided_choice=["a b c", "d e f"], max_tokens=2)["choices"]
    assert (len(cut["message"]["content"]), cut["finish_reason"]) == (3, "length")
