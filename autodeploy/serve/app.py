"""Puts the routes together."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from autodeploy import __version__
from autodeploy.serve.bodies import hoist_definitions
from autodeploy.serve.chat import chat_router
from autodeploy.serve.completions import completions_router
from autodeploy.serve.dialect import Dialect
from autodeploy.serve.errors import as_api_error
from autodeploy.serve.guard import Guard
from autodeploy.serve.logprobs import Spellings
from autodeploy.serve.service import Service
from autodeploy.serve.status import status_router


def create_app(service: Service) -> FastAPI:
    """It has no /docs page, which would load scripts from another site."""
    app = FastAPI(title="autodeploy", version=__version__, docs_url=None, redoc_url=None)
    tokenizer = service.llm.tokenizer
    spellings = None if tokenizer is None else Spellings(tokenizer.backend_tokenizer)
    dialect = Dialect(tokenizer) if getattr(tokenizer, "chat_template", None) else None
    app.include_router(chat_router(service, spellings, dialect))
    app.include_router(completions_router(service, spellings))
    app.include_router(status_router(service))
    app.add_middleware(Guard, service=service)
    app.add_exception_handler(HTTPException, _routing_error)
    generate_openapi = app.openapi
    app.openapi = lambda: hoist_definitions(generate_openapi())  # type: ignore[method-assign]
    return app


async def _routing_error(request: Request, error: Exception) -> Response:
    return as_api_error(error).response
