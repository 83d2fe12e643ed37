"""Routes that skip FastAPI's search for arguments, which adds a tenth of a millisecond a call."""

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request as HttpRequest
from fastapi import Response as HttpResponse
from fastapi.routing import APIRoute


class DirectRoute(APIRoute):
    """Its function takes the request and then headers, as text or None, and returns a response."""

    def get_route_handler(self) -> Callable[[HttpRequest], Coroutine[Any, Any, HttpResponse]]:
        endpoint, names = self.endpoint, [each.alias for each in self.dependant.header_params]

        async def handle(http: HttpRequest) -> HttpResponse:
            response: HttpResponse = await endpoint(http, *map(http.headers.get, names))
            return response

        return handle
