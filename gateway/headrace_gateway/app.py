"""Put the routes together."""

from importlib.metadata import version
from typing import TYPE_CHECKING

from fastapi import FastAPI

from headrace_gateway import native_api, tokenizer_api
from headrace_gateway.api_keys import ApiKeys
from headrace_gateway.authentication import require_keys
from headrace_gateway.batch_api.objects import BatchBody
from headrace_gateway.batch_api.routes import batches_router, files_router
from headrace_gateway.batch_api.storage import Storage
from headrace_gateway.http import error_replies
from headrace_gateway.http.direct_route import DirectRouting
from headrace_gateway.http.json_body import add_body_schemas
from headrace_gateway.monitoring import status_api
from headrace_gateway.monitoring.calls import CallMiddleware
from headrace_gateway.monitoring.metrics import Metrics, MetricsMiddleware
from headrace_gateway.openai_api import embeddings, transcriptions
from headrace_gateway.openai_api import routes as openai_api
from headrace_gateway.openai_api.chat_body import ChatBody
from headrace_gateway.openai_api.completion_body import CompletionBody
from headrace_gateway.openai_api.responses import routes as responses
from headrace_gateway.openai_api.responses.body import ResponseBody
from headrace_gateway.openai_api.responses.store import ResponseStore
from headrace_gateway.served_models import ServedModels
from headrace_protocol.request import Request

if TYPE_CHECKING:
    from headrace_protocol.service.tracing import Tracing


def create_app(
    models: ServedModels,
    keys: ApiKeys,
    tracing: "Tracing | None" = None,
    store: ResponseStore | None = None,
    storage: Storage | None = None,
) -> FastAPI:
    app = FastAPI(
        title="Headrace",
        version=version("headrace"),
        responses=error_replies.DOCUMENTED,
        docs_url=None,  # these two pages would load scripts from a third party
        redoc_url=None,
        redirect_slashes=False,
        # We make our own, and it would look for three providers at every call.
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    metrics = Metrics([model.name for model in models])
    app.include_router(openai_routes := openai_api.router(models, metrics))
    app.include_router(responses.router(store or ResponseStore(models), metrics))
    app.include_router(embeddings.router(models))
    app.include_router(transcriptions.router(models))
    app.include_router(tokenizer_api.router(models))
    app.include_router(files_router(storage))
    app.include_router(batches_router(storage, models))
    app.include_router(native_api.router(models))
    app.include_router(status_api.router(models, metrics))
    app.add_middleware(DirectRouting, routes=openai_routes.routes)
    require_keys(app, keys)
    app.add_middleware(MetricsMiddleware, metrics=metrics)
    app.add_middleware(CallMiddleware, tracing=tracing)
    error_replies.add_handlers(app)
    add_body_schemas(app, [ResponseBody, tokenizer_api.TokenizeBody, tokenizer_api.DetokenizeBody])
    add_body_schemas(app, [CompletionBody, ChatBody, embeddings.EmbeddingBody, Request, BatchBody])
    return app
