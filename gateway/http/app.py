"""The routes."""

from importlib.metadata import version
from typing import Annotated, Any

from fastapi import APIRouter, FastAPI, Path, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic_core import to_json

from backends.vocabulary import NO_TOKENS
from gateway.chat.formats import ChatFormat, CompletionFormat, ReplyFormat
from gateway.chat.model import LanguageModel
from gateway.chat.reply import Reply
from gateway.chat.service import chat, complete
from gateway.decisions import dialects
from gateway.embeddings import Embedder
from gateway.http import pages
from gateway.http.access import Guard
from gateway.http.admission import Admission
from gateway.http.bodies import MAX_BODY_BYTES, MAX_BYTES_WITH_IMAGES
from gateway.http.description import DescribedApp
from gateway.http.errors import ErrorBodies, handle_errors
from gateway.http.examples import MODEL_NAMES
from gateway.http.journal import ID_HEADERS, Journal
from gateway.http.json_route import JsonRoute
from gateway.http.metrics import Metrics
from gateway.http.streaming import EventStream
from gateway.http.visits import Visit, WatchedReply
from gateway.registry import Registry
from gateway.relay.service import Relay
from gateway.rerank.dialects import rerank
from gateway.rerank.service import Reranker
from schemas.chat import ChatCompletion, ChatRequest
from schemas.completions import Completion, CompletionRequest
from schemas.config import ServerOptions
from schemas.embeddings import EmbeddingList, EmbeddingRequest
from schemas.errors import ErrorBody, UnavailableError
from schemas.generation import GenerationRequest
from schemas.models import ModelCard, ModelList
from schemas.openai_decisions import DecisionReply, DecisionRequest
from schemas.rerank import Ranking, RerankRequest, TeiResult
from schemas.systemone import SystemOneReply, SystemOneRequest

_REFUSALS: dict[int | str, dict[str, Any]] = {"4XX": {"model": ErrorBody}}
_inference = APIRouter(route_class=JsonRoute, tags=["Inference"], responses=_REFUSALS)
_status = APIRouter(tags=["Status"], responses=_REFUSALS)


def create_app(registry: Registry, options: ServerOptions) -> FastAPI:
    app = DescribedApp(
        title="logitgate",
        summary="A request's constraints are enforced or refused, never ignored.",
        description="The examples leave out `model`, which is needed only if several models fit.",
        version=version("logitgate"),
        docs_url=None,
        redoc_url=None,
    )
    max_body_bytes = MAX_BYTES_WITH_IMAGES if registry.takes_images else MAX_BODY_BYTES
    app.state.registry = registry
    app.state.admission = admission = Admission(options, max_body_bytes)
    app.state.metrics = metrics = Metrics(registry, admission)
    # From the inside out. A browser's preflight has no key, so it is answered before the guard.
    app.add_middleware(Guard, options)
    app.add_middleware(ErrorBodies)
    if options.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=[*ID_HEADERS, "retry-after", "server-timing", "x-should-retry"],
        )
    app.add_middleware(Journal, admission, metrics)
    app.include_router(_inference)
    app.include_router(_status)
    app.include_router(pages.router)
    handle_errors(app)
    return app


@_inference.post(
    "/v1/chat/completions", summary="Chat, whole or streamed", response_model=ChatCompletion
)
async def chat_completions(body: ChatRequest, request: Request) -> Response:
    name, model = _registry(request).pick_or_relay(LanguageModel, body.model)
    visit = Visit(request, name)
    if isinstance(model, Relay):
        shape = ChatFormat(name, NO_TOKENS, body.logprobs)
        return await _respond(await model.chat(body), shape, body, visit)
    shape = ChatFormat(name, model.vocabulary, body.alternatives is not None)
    return await _respond(await chat(model, visit.private(body)), shape, body, visit)


@_inference.post("/v1/completions", summary="Continue a plain prompt", response_model=Completion)
async def completions(body: CompletionRequest, request: Request) -> Response:
    name, model = _registry(request).pick(LanguageModel, body.model)
    visit = Visit(request, name)
    shape = CompletionFormat(name, model.vocabulary, body.alternatives is not None)
    return await _respond(await complete(model, visit.private(body)), shape, body, visit)


@_inference.post(
    "/rerank",
    summary="Rank documents, for TEI's clients too",
    response_model=Ranking | list[TeiResult],
)
@_inference.post(
    "/v2/rerank", summary="Rank documents, for Cohere's v2 clients", response_model=Ranking
)
@_inference.post("/v1/rerank", summary="Rank documents for a query", response_model=Ranking)
async def rerank_documents(body: RerankRequest, request: Request) -> Response:
    name, model = _registry(request).pick(Reranker, body.model)
    body = Visit(request, name).private(body)
    return _json(await rerank(model, name, body, with_data=request.url.path.endswith("/v1/rerank")))


@_inference.post("/v1/embeddings", summary="Embed texts", response_model=EmbeddingList)
async def embeddings(body: EmbeddingRequest, request: Request) -> Response:
    name, model = _registry(request).pick_or_relay(Embedder, body.model)
    ticket = Visit(request, name).record.ticket
    reply = await model.embed(name, body)
    ticket.prompt_tokens = reply["usage"]["prompt_tokens"]
    return _json(reply)


@_inference.post(
    "/v1/systemone",
    summary="Answer typed questions, in System One's format",
    response_model=SystemOneReply,
)
async def system_one(body: SystemOneRequest, request: Request) -> Response:
    name, decider = _registry(request).pick_decider(body)
    return _json(await dialects.answer(decider, name, Visit(request, name).private(body)))


@_inference.post(
    "/v1/decisions",
    summary="Answer typed questions, in OpenAI's format",
    response_model=DecisionReply,
)
async def decisions(body: DecisionRequest, request: Request) -> Response:
    name, decider = _registry(request).pick_decider(body)
    return _json(await dialects.answer(decider, name, Visit(request, name).private(body)))


@_status.get("/v1/models", summary="List the models, with their kinds")
async def list_models(request: Request) -> ModelList:
    return _registry(request).listing()


@_status.get("/v1/models/{name:path}", summary="Describe one model")
async def describe_model(
    name: Annotated[str, Path(openapi_examples=MODEL_NAMES)], request: Request
) -> ModelCard:
    return _registry(request).card(name)


@_status.get("/health", summary="Check that every model's backend is up")
async def health(request: Request) -> dict[str, str]:
    for name, model in _registry(request).models.items():
        if not await model.backend.is_healthy():
            raise UnavailableError(f"The backend of `{name}` is down.")
    return {"status": "ok"}


@_status.get("/metrics", summary="Read the Prometheus metrics", response_class=PlainTextResponse)
async def prometheus_metrics(request: Request) -> Response:
    text = generate_latest(request.app.state.metrics.registry)
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


def _registry(request: Request) -> Registry:
    registry: Registry = request.app.state.registry
    return registry


async def _respond(
    reply: Reply, shape: ReplyFormat, body: GenerationRequest, visit: Visit
) -> Response:
    reply = WatchedReply(reply, visit)
    if body.stream:
        return await EventStream(reply, shape, body.stream_options, visit.record).response()
    return _json(shape.whole(await reply.collect(), reply.usage()))


def _json(body: object) -> Response:
    return Response(to_json(body), media_type="application/json")
