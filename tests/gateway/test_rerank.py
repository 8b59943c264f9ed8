import pytest
from transformers import AutoModelForSequenceClassification

from backends.checkpoint import fetch_tokenizer, load_tokenizer
from gateway.loading import load_models
from gateway.rerank.pairs import PairEncoder
from gateway.rerank.service import Reranker, rerank
from schemas.config import Settings
from schemas.rerank import RerankRequest
from tests.support.models import MINILM

QUERY = "How many people live in Berlin?"
MUSEUMS = "Berlin is well known for its museums."
POPULATION = "Berlin had a population of 3,520,031 in 2019."
PUBLISHED = [8.403, -4.320]


@pytest.fixture(scope="module")
def pairs():
    return PairEncoder(load_tokenizer(fetch_tokenizer(MINILM)), 512)


def test_minilm_gives_its_published_margins(server):
    reply = server.ok("rerank", query=QUERY, documents=[MUSEUMS, POPULATION], return_margin=True)
    assert [result["index"] for result in reply["results"]] == [1, 0]
    assert [result["margin"] for result in reply["results"]] == pytest.approx(PUBLISHED, abs=1e-3)
    scores = [result["relevance_score"] for result in reply["results"]]
    assert scores == pytest.approx([0.99978, 0.01312], abs=1e-4)


async def test_bfloat16_stays_close_to_them(loader):
    registry = load_models(Settings(models=[MINILM], dtype="bfloat16", device="cpu"), loader)
    name, model = registry.pick(Reranker, None)
    request = RerankRequest(query=QUERY, documents=[POPULATION, MUSEUMS], return_margin=True)
    results = (await rerank(model, name, request))["results"]
    assert [result["margin"] for result in results] == pytest.approx(PUBLISHED, abs=0.1)


def test_a_mixed_batch_equals_the_padded_stock_model(server):
    documents = [MUSEUMS * repeats for repeats in (1, 0, 55, 7, 60, 30, 2)]
    inputs = load_tokenizer(fetch_tokenizer(MINILM))(
        [QUERY] * len(documents), documents, padding=True, return_tensors="pt"
    )
    stock = AutoModelForSequenceClassification.from_pretrained(MINILM)
    reply = server.ok("rerank", query=QUERY, documents=documents, return_margin=True)
    margins = [each["margin"] for each in sorted(reply["results"], key=lambda each: each["index"])]
    assert margins == pytest.approx(stock(**inputs).logits[:, 0].tolist(), abs=1e-3)
    assert reply["usage"]["total_tokens"] == inputs["attention_mask"].sum()


def test_what_a_result_holds(server):
    body = {"query": QUERY, "documents": [MUSEUMS, {"text": POPULATION}]}
    assert set(server.ok("rerank", **body)["results"][0]) == {"index", "relevance_score"}
    (best,) = server.ok("rerank", **body, top_n=1, return_documents=True)["results"]
    assert best["document"] == {"text": POPULATION}
    assert server.ok("rerank", query=QUERY, documents=[])["results"] == []


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"documents": ["short", "word " * 600]}, "documents[1]"),
        ({"documents": ["a" * 60_000]}, "documents[0]"),
        ({"documents": [{"title": "a"}]}, "documents[0].title"),
        ({"query": "word " * 600}, "query"),
        ({"instruction": "Prefer numbers."}, "instruction"),
    ],
)
def test_refusals_name_the_input(server, fields, param):
    response = server.post("rerank", **{"query": QUERY, "documents": ["a"]} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_a_documents_own_separator_stays_text(pairs):
    (pair,) = pairs.encode("a [SEP] b", ["c [SEP] d"])
    assert pair.ids.count(102) == 2


async def test_results_are_ordered_by_margin_then_by_index(pairs):
    class Backend:
        async def run(self, pairs):
            return [40.0, -800.0, 41.0, 40.0]

    request = RerankRequest(query="q", documents=list("abcd"))
    results = (await rerank(Reranker(Backend(), pairs), "name", request))["results"]
    assert [tuple(each.values()) for each in results] == [(2, 1.0), (0, 1.0), (3, 1.0), (1, 0.0)]
