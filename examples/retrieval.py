"""Retrieval with reranking in LangChain: shortlist by keywords, rerank, and answer from the best.

pip install ./integrations/langchain
python examples/retrieval.py ["your question"]

The server is at LOGITGATE_BASE_URL, by default http://127.0.0.1:8000.
"""

import re
import sys

from langchain_core.documents import Document
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.retrievers import BaseRetriever
from langchain_logitgate import ChatLogitgate, LogitgateRerank
from openai import APIConnectionError

QUESTION = "How long does it take to get my money back for an order?"
HELP_PAGES = {
    "packing": "How long it can take to pack an order depends on its size.",
    "tracking": "To get a tracking link for an order, open My Orders.",
    "refunds": "A refund puts the money back on your card within five working days.",
    "gift-cards": "Money on a gift card does not expire.",
    "password": "Reset your password from the sign-in page.",
    "hours": "Our phone line is open from nine until six.",
}
PROMPT = ChatPromptTemplate(
    [("user", "{context}\n\nAnswer in one sentence, from the text above: {question}")]
)


class KeywordRetriever(BaseRetriever):
    """Ranks by shared words: cheap, and easy to mislead. A vector store would go here."""

    documents: list[Document]
    k: int = 4

    def _get_relevant_documents(self, query: str, **_: object) -> list[Document]:
        wanted = words(query)
        ranked = sorted(self.documents, key=lambda page: -len(wanted & words(page.page_content)))
        return ranked[: self.k]


def words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.lower()))


def main(question: str) -> None:
    pages = [Document(text, id=name) for name, text in HELP_PAGES.items()]
    shortlist = KeywordRetriever(documents=pages).invoke(question)
    print("By keywords:", ", ".join(str(page.id) for page in shortlist))

    ranked = LogitgateRerank(top_n=None).compress_documents(shortlist, question)
    scored = (f"{page.id} ({page.metadata['relevance_score']:.3f})" for page in ranked)
    print("Reranked:", ", ".join(scored))

    answer = PROMPT | ChatLogitgate(temperature=0, max_tokens=60)
    # A small model does best with one page, and nothing to distract it.
    context = ranked[0].page_content
    print("Answer:", answer.invoke({"context": context, "question": question}).text)


if __name__ == "__main__":
    try:
        main(" ".join(sys.argv[1:]) or QUESTION)
    except APIConnectionError:
        sys.exit("No server answers. Start one with `make serve`.")
