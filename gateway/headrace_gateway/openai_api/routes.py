"""OpenAI's routes."""

import time
from typing import Literal

from fastapi import APIRouter
from fastapi import Request as HttpRequest
from fastapi import Response as HttpResponse
from fastapi.routing import APIRoute
from pydantic import BaseModel

from headrace_gateway.http.direct_route import DirectRoute
from headrace_gateway.http.json_body import documented_body, read_json_object
from headrace_gateway.idempotency import KeyHeader
from headrace_gateway.monitoring.metrics import Metrics
from headrace_gateway.openai_api.answers import Answer
from headrace_gateway.openai_api.asker import http_asker
from headrace_gateway.openai_api.chat_body import ChatBody
from headrace_gateway.openai_api.completion_body import CompletionBody
from headrace_gateway.openai_api.delivery import WHOLE_OR_STREAMED, deliver_streamed, deliver_whole
from headrace_gateway.openai_api.prepared import Prepared
from headrace_gateway.openai_api.preparing import prepare_chat, prepare_completion
from headrace_gateway.served_model import ServedModel
from headrace_gateway.served_model_names import adapter_names, look_up
from headrace_gateway.served_models import ServedModels, ask_available


class ModelEntry(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "headrace"
    max_model_len: int | None  # unknown until a replica has started


class AdapterEntry(ModelEntry):
    parent: str


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[AdapterEntry | ModelEntry]


def router(models: ServedModels, metrics: Metrics) -> APIRouter:
    routes = APIRouter(tags=["OpenAI"], route_class=DirectRoute)
    started = int(time.time())

    @routes.post(
        "/v1/completions",
        responses=WHOLE_OR_STREAMED,
        openapi_extra=documented_body(CompletionBody),
    )
    async def create_completion(http: HttpRequest, key: KeyHeader = None) -> HttpResponse:
        """Continue one prompt or several, given as text or as token ids."""
        fields = await read_json_object(http)
        prepared = await prepare_completion(models, fields, http_asker(http, key, fields))
        return await deliver(http, prepared)

    @routes.post(
        "/v1/chat/completions", responses=WHOLE_OR_STREAMED, openapi_extra=documented_body(ChatBody)
    )
    async def create_chat_completion(http: HttpRequest, key: KeyHeader = None) -> HttpResponse:
        """Write the assistant's next turn, using the model's chat template."""
        fields = await read_json_object(http)
        prepared = await prepare_chat(models, fields, http_asker(http, key, fields))
        return await deliver(http, prepared)

    routes.route_class = APIRoute  # the rest return models, which FastAPI writes

    @routes.get("/v1/models")
    async def list_models() -> ModelList:
        """The models that accept requests, and their adapters."""
        entries = await ask_available(list(models), describe)
        adapters = [
            _as_adapter(entries[model.name], name)
            for name, (model, _) in await adapter_names(models)
            if model.name in entries
        ]
        return ModelList(data=[*entries.values(), *adapters])

    @routes.get("/v1/models/{name:path}")
    async def get_model(name: str) -> AdapterEntry | ModelEntry:
        model, adapter = await look_up(models, name)
        entry = await describe(model)
        return _as_adapter(entry, name) if adapter else entry

    async def describe(model: ServedModel) -> ModelEntry:
        admission = await model.admission_if_started()
        context = admission.card.max_seq_len if admission else None
        return ModelEntry(id=model.name, created=started, max_model_len=context)

    async def deliver(http: HttpRequest, prepared: Prepared[Answer]) -> HttpResponse:
        if prepared.requests[0].streaming:
            first_token = metrics.time_to_first_token.labels(prepared.model.name)
            return await deliver_streamed(http, prepared, first_token)
        return await deliver_whole(http, prepared)

    return routes


def _as_adapter(parent: ModelEntry, name: str) -> AdapterEntry:
    return AdapterEntry(**parent.model_dump() | {"id": name, "parent": parent.id})
