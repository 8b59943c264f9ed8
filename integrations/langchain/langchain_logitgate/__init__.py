"""LangChain's chat model, reranker and decisions for a logitgate server."""

from langchain_logitgate.chat_models import ChatLogitgate
from langchain_logitgate.decisions import Decision, LogitgateDecider
from langchain_logitgate.rerank import LogitgateRerank

__all__ = ["ChatLogitgate", "Decision", "LogitgateDecider", "LogitgateRerank"]
