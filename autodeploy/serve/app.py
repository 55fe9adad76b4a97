"""Puts the routes together."""

from fastapi import APIRouter, FastAPI, Request, Response
from starlette.exceptions import HTTPException

from autodeploy import __version__
from autodeploy.serve.bodies import hoist_definitions
from autodeploy.serve.chat import chat_router
from autodeploy.serve.completions import completions_router
from autodeploy.serve.dialect import Dialect
from autodeploy.serve.errors import ApiError
from autodeploy.serve.guard import Guard
from autodeploy.serve.logprobs import Spellings
from autodeploy.serve.service import Service
from autodeploy.serve.status import status_router

_TEXT_OFFER = "a text model: POST to /v1/chat/completions or /v1/completions"
_SPEECH_OFFER = "a speech model: POST to /v1/audio/transcriptions or /v1/audio/translations"


def create_app(service: Service) -> FastAPI:
    """It has no /docs page, which would load scripts from another site."""
    app = FastAPI(title="autodeploy", version=__version__, docs_url=None, redoc_url=None)
    for router in (*(_audio_routers if service.takes_audio else _text_routers)(service), status_router(service)):
        app.include_router(router)
    app.add_middleware(Guard, service=service)

    @app.exception_handler(HTTPException)
    async def routing_error(request: Request, error: HTTPException) -> Response:
        offer = _SPEECH_OFFER if service.takes_audio else _TEXT_OFFER
        message = f"{error.detail}. This server has {offer}. /openapi.json lists the routes."
        return ApiError(error.status_code, message, headers=error.headers).response

    generate_openapi = app.openapi
    app.openapi = lambda: hoist_definitions(generate_openapi())  # type: ignore[method-assign]
    return app


def _text_routers(service: Service) -> list[APIRouter]:
    tokenizer = service.llm.tokenizer
    spellings = None if tokenizer is None else Spellings(tokenizer.backend_tokenizer)
    dialect = Dialect(tokenizer) if getattr(tokenizer, "chat_template", None) else None
    return [chat_router(service, spellings, dialect), completions_router(service, spellings)]


def _audio_routers(service: Service) -> list[APIRouter]:
    from autodeploy.serve.audio import audio_router
    from autodeploy.serve.live import live_router

    return [audio_router(service), live_router(service)]
