import copy

import openai
import pytest
from langchain_core.documents import Document
from langchain_logitgate import LogitgateRerank

from tests.support.models import MINILM

QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    Document("Bananas are yellow.", id="fruit"),
    Document("Berlin is well known for its museums.", id="museums"),
    Document("Berlin had a population of 3,520,031 in 2019.", id="people", metadata={"page": 7}),
]


async def test_the_best_documents_come_back_as_scored_copies(server):
    rerank, before = LogitgateRerank(model=MINILM, top_n=2, **server), copy.deepcopy(DOCUMENTS)
    ranked = rerank.compress_documents(DOCUMENTS, QUERY)
    assert [document.id for document in ranked] == ["people", "museums"]
    assert ranked[0].metadata == {"page": 7, "relevance_score": pytest.approx(1, abs=0.01)}
    assert await rerank.acompress_documents(DOCUMENTS, QUERY) == ranked
    assert before == DOCUMENTS


def test_all_documents_with_their_margins(server):
    rerank = LogitgateRerank(top_n=None, extra_body={"return_margin": True}, **server)
    ranked = rerank.compress_documents(DOCUMENTS * 2, QUERY)
    assert [document.metadata["margin"] > 0 for document in ranked] == [True] * 2 + [False] * 4


def test_an_unknown_model_gets_the_servers_list(server):
    with pytest.raises(openai.NotFoundError, match=MINILM):
        LogitgateRerank(model="other", **server).compress_documents(DOCUMENTS, QUERY)
