"""The routes."""

from collections.abc import Sequence
from importlib.metadata import version

from fastapi import APIRouter, FastAPI, Request, Response
from pydantic_core import to_json

from backends.vocabulary import NO_TOKENS
from gateway.chat.formats import ChatFormat, CompletionFormat, ReplyFormat
from gateway.chat.model import LanguageModel
from gateway.chat.reply import Reply
from gateway.chat.service import chat, complete
from gateway.decisions import dialects
from gateway.embeddings import Embedder
from gateway.http.bodies import MAX_BODY_BYTES, MAX_BYTES_WITH_IMAGES
from gateway.http.errors import handle_errors
from gateway.http.json_route import JsonRoute
from gateway.http.keys import RequireKey
from gateway.http.request_ids import RequestIds
from gateway.http.streaming import EventStream
from gateway.registry import Registry
from gateway.relay.service import Relay
from gateway.rerank.dialects import rerank
from gateway.rerank.service import Reranker
from schemas.chat import ChatCompletion, ChatRequest
from schemas.completions import Completion, CompletionRequest
from schemas.embeddings import EmbeddingList, EmbeddingRequest
from schemas.errors import ErrorBody, UnavailableError
from schemas.generation import GenerationRequest
from schemas.models import ModelCard, ModelList
from schemas.openai_decisions import DecisionReply, DecisionRequest
from schemas.rerank import Ranking, RerankRequest, TeiResult
from schemas.systemone import SystemOneReply, SystemOneRequest

_inference = APIRouter(route_class=JsonRoute, responses={"4XX": {"model": ErrorBody}})
_status = APIRouter()


def create_app(registry: Registry, keys: Sequence[str] = ()) -> FastAPI:
    app = FastAPI(title="logitgate", version=version("logitgate"), redoc_url=None)
    app.state.registry = registry
    app.state.max_body_bytes = MAX_BYTES_WITH_IMAGES if registry.takes_images else MAX_BODY_BYTES
    if keys:
        app.add_middleware(RequireKey, keys)
    app.add_middleware(RequestIds)
    app.include_router(_inference)
    app.include_router(_status)
    handle_errors(app)
    return app


@_inference.post("/v1/chat/completions", response_model=ChatCompletion)
async def chat_completions(body: ChatRequest, request: Request) -> Response:
    name, model = _registry(request).pick_or_relay(LanguageModel, body.model)
    if isinstance(model, Relay):
        return await _respond(
            await model.chat(body), ChatFormat(name, NO_TOKENS, body.logprobs), body
        )
    shape = ChatFormat(name, model.vocabulary, body.alternatives is not None)
    return await _respond(await chat(model, body), shape, body)


@_inference.post("/v1/completions", response_model=Completion)
async def completions(body: CompletionRequest, request: Request) -> Response:
    name, model = _registry(request).pick(LanguageModel, body.model)
    shape = CompletionFormat(name, model.vocabulary, body.alternatives is not None)
    return await _respond(await complete(model, body), shape, body)


@_inference.post("/rerank", response_model=Ranking | list[TeiResult])
@_inference.post("/v2/rerank", response_model=Ranking)
@_inference.post("/v1/rerank", response_model=Ranking)
async def rerank_documents(body: RerankRequest, request: Request) -> Response:
    name, model = _registry(request).pick(Reranker, body.model)
    return _json(await rerank(model, name, body, with_data=request.url.path.endswith("/v1/rerank")))


@_inference.post("/v1/embeddings", response_model=EmbeddingList)
async def embeddings(body: EmbeddingRequest, request: Request) -> Response:
    name, model = _registry(request).pick_or_relay(Embedder, body.model)
    return _json(await model.embed(name, body))


@_inference.post("/v1/systemone", response_model=SystemOneReply)
async def system_one(body: SystemOneRequest, request: Request) -> Response:
    name, decider = _registry(request).pick_decider(body)
    return _json(await dialects.answer(decider, name, body))


@_inference.post("/v1/decisions", response_model=DecisionReply)
async def decisions(body: DecisionRequest, request: Request) -> Response:
    name, decider = _registry(request).pick_decider(body)
    return _json(await dialects.answer(decider, name, body))


@_status.get("/v1/models")
async def list_models(request: Request) -> ModelList:
    return _registry(request).listing()


@_status.get("/v1/models/{name:path}")
async def describe_model(name: str, request: Request) -> ModelCard:
    return _registry(request).card(name)


@_status.get("/health")
async def health(request: Request) -> dict[str, str]:
    for name, model in _registry(request).models.items():
        if not await model.backend.is_healthy():
            raise UnavailableError(f"The backend of `{name}` is down.")
    return {"status": "ok"}


def _registry(request: Request) -> Registry:
    registry: Registry = request.app.state.registry
    return registry


async def _respond(reply: Reply, shape: ReplyFormat, body: GenerationRequest) -> Response:
    if body.stream:
        return await EventStream(reply, shape, body.stream_options).response()
    return _json(shape.whole(await reply.collect(), reply.usage()))


def _json(body: object) -> Response:
    return Response(to_json(body), media_type="application/json")
