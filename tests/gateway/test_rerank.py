import cohere
import httpx
import pytest
import voyageai
from transformers import AutoModelForSequenceClassification

from backends.checkpoint import fetch_tokenizer, load_tokenizer
from gateway.loading.models import load_models
from gateway.rerank.dialects import rerank
from gateway.rerank.families import Classifier
from gateway.rerank.frames import PairFramer
from gateway.rerank.service import Reranker
from schemas.config import Settings
from schemas.rerank import RerankRequest
from tests.support.models import MINILM

QUERY = "How many people live in Berlin?"
MUSEUMS = "Berlin is well known for its museums."
POPULATION = "Berlin had a population of 3,520,031 in 2019."
PUBLISHED = [8.403, -4.320]


@pytest.fixture(scope="module")
def framer():
    return PairFramer(load_tokenizer(fetch_tokenizer(MINILM)))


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
        ({"documents": [{"title": "a"}]}, "documents[0]"),
        ({"documents": [{"title": "a"}], "rank_fields": ["title", "bdy"]}, "rank_fields"),
        ({"rank_fields": ["title"]}, "rank_fields"),
        ({"documents": None}, "documents"),
        ({"texts": ["a"]}, "documents"),
        ({"encoder_chunk_size": 4}, "encoder_chunk_size"),
        ({"query": "word " * 600}, "query"),
        ({"instruction": "Prefer numbers."}, "instruction"),
    ],
)
def test_refusals_name_the_input(server, fields, param):
    response = server.post("rerank", **{"query": QUERY, "documents": ["a"]} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_a_documents_own_separator_stays_text(framer):
    (ids,) = framer.frame("a [SEP] b").encode(["c [SEP] d"])
    assert ids.count(102) == 2


async def test_results_are_ordered_by_margin_then_by_index(framer):
    class Backend:
        context_length = 512

        async def run(self, pairs):
            return [40.0, -800.0, 41.0, 40.0]

    request = RerankRequest(query="q", documents=list("abcd"))
    results = (await rerank(Reranker(Classifier(Backend(), framer)), "name", request))["results"]
    assert [tuple(each.values()) for each in results] == [(2, 1.0), (0, 1.0), (3, 1.0), (1, 0.0)]


def test_an_answer_at_the_end_of_a_long_document_is_found(server):
    body = {"query": QUERY, "documents": ["Cats sleep a lot. " * 300 + POPULATION * 2]}
    whole, cut = (server.ok("rerank", **body, truncate=cut)["results"][0] for cut in (None, True))
    assert whole["relevance_score"] > 100 * cut["relevance_score"]


@pytest.mark.filterwarnings("ignore:'asyncio.iscoroutinefunction' is deprecated")  # In the SDK.
def test_both_cohere_clients(server):
    options = {"base_url": server.url, "api_key": "unused", "httpx_client": httpx.Client()}
    objects = [
        {"title": "Sights", "body": MUSEUMS, "views": 3},
        {"title": "People", "body": POPULATION},
    ]
    with options["httpx_client"]:
        first = cohere.Client(**options).rerank(
            query=QUERY,
            documents=objects,
            rank_fields=["title", "body"],
            return_documents=True,
            max_chunks_per_doc=10,
        )
        second = cohere.ClientV2(**options).rerank(
            model=MINILM,
            query=QUERY,
            documents=[MUSEUMS, POPULATION],
            top_n=1,
            max_tokens_per_doc=4096,
        )
    assert [(each.index, each.document.title) for each in first.results] == [
        (1, "People"),
        (0, "Sights"),
    ]
    assert [(each.index, round(each.relevance_score, 4)) for each in second.results] == [
        (1, 0.9998)
    ]


def test_the_voyage_client(server):
    client = voyageai.Client(api_key="unused", base_url=f"{server.url}/v1")
    reply = client.rerank(QUERY, [MUSEUMS, POPULATION], MINILM, top_k=1)
    assert ([each.document for each in reply.results], reply.total_tokens) == ([POPULATION], 42)
    filler = "Cats sleep a lot. " * 300
    reply = client.rerank(QUERY, [filler, filler + POPULATION * 2], MINILM)
    assert reply.results[0].relevance_score > 100 * reply.results[1].relevance_score


def test_teis_shape(server):
    fields = {
        "raw_scores": True,
        "return_text": True,
        "truncate": False,
        "truncation_direction": "Right",
    }
    reply = server.http.post(
        "/rerank", json={"query": QUERY, "texts": [MUSEUMS, POPULATION], **fields}
    )
    assert reply.json() == [
        {"index": 1, "score": pytest.approx(PUBLISHED[0], abs=1e-3), "text": POPULATION},
        {"index": 0, "score": pytest.approx(PUBLISHED[1], abs=1e-3), "text": MUSEUMS},
    ]


def test_jinas_and_vllms_shape_with_every_field_null(server):
    fields = (
        "instruction",
        "return_documents",
        "max_tokens_per_doc",
        "max_chunks_per_doc",
        "truncation",
        "rank_fields",
    )
    body = {"query": QUERY, "documents": [{"text": MUSEUMS}, POPULATION], "top_n": 0, "priority": 0}
    reply = server.http.post("/rerank", json=body | dict.fromkeys(fields)).json()
    assert (reply["model"], [each["index"] for each in reply["results"]]) == (MINILM, [1, 0])
