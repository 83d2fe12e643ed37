"""POST routes that skip FastAPI's router and its search for arguments, which slow every call."""

from collections.abc import Iterable

from fastapi import Request as HttpRequest
from fastapi import Response as HttpResponse
from fastapi.routing import APIRoute
from starlette.routing import BaseRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace_gateway.http.error_replies import ANSWERED, error_reply


class DirectRoute(APIRoute):
    """Its function takes the request and then headers, as text or None, and returns a response."""

    async def answer(self, http: HttpRequest) -> HttpResponse:
        headers = [http.headers.get(each.alias) for each in self.dependant.header_params]
        try:
            response: HttpResponse = await self.endpoint(http, *headers)
        except ANSWERED as error:
            return error_reply(error)
        return response


class DirectRouting:
    """FastAPI still documents these routes, and answers other methods on their paths."""

    def __init__(self, app: ASGIApp, routes: Iterable[BaseRoute]) -> None:
        self._app = app
        self._routes = {each.path: each for each in routes if isinstance(each, DirectRoute)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        if scope["method"] == "POST" and (route := self._routes.get(scope["path"])):
            scope["route"] = route
            answer = await route.answer(HttpRequest(scope, receive))
        await answer(scope, receive, send)
