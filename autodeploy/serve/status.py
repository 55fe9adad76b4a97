"""The routes that describe the server."""

from typing import Any

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from autodeploy import __version__
from autodeploy.serve.errors import ApiError
from autodeploy.serve.service import Service


def status_router(service: Service) -> APIRouter:
    router = APIRouter()
    card = {
        "id": service.settings.name,
        "object": "model",
        "created": service.created,
        "owned_by": "autodeploy",
        "max_model_len": service.llm.options.max_seq_len,
    }

    @router.get("/health")
    async def health() -> dict[str, str]:
        try:
            service.require_health()
        except ApiError as error:  # this route needs no key, so it keeps the cause to itself
            raise ApiError(error.status, "The engine has stopped.", code=error.code) from None
        return {"status": "ok"}

    @router.get("/version")
    async def version() -> dict[str, str]:
        return {"version": __version__}

    @router.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @router.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> dict[str, Any]:
        service.require_model(name)
        return card

    @router.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return router
