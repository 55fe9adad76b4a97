"""Reads a request's JSON body, and describes it for OpenAPI. FastAPI's own reading is slower and quotes the input."""

from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.requests import Request

from autodeploy.serve.errors import ApiError


async def read_body[Body: BaseModel](request: Request, kind: type[Body]) -> tuple[Body, int]:
    """The body, and its size in bytes."""
    data = await request.body()
    # Also keeps web pages from using a server on localhost: a browser asks first before it sends this type.
    if media_type(request) != "application/json":
        raise ApiError(415, "Send the body as JSON, with the header 'Content-Type: application/json'.")
    return parse_json(data, kind), len(data)


def media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def parse_json[Body: BaseModel](data: bytes, kind: type[Body]) -> Body:
    try:
        content = from_json(data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        raise explained(error, content) from None


def explained(error: ValidationError, content: Any) -> ApiError:
    """Of a union's complaints, the one that got furthest into the value."""
    problems = error.errors(include_url=False, include_context=False, include_input=False)
    paths = [_path(problem["loc"], content, problem["type"] == "missing") for problem in problems[:16]]
    path, problem = max(zip(paths, problems, strict=False), key=lambda pair: len(pair[0]))
    param = "".join(f"[{key}]" if isinstance(key, int) else f".{key:.80}" for key in path).removeprefix(".")
    message = problem["msg"].removeprefix("Value error, ").partition(" or instance of")[0].rstrip(".")
    return ApiError(400, f"{param or 'The body'}: {message}{'' if message.endswith('?') else '.'}", param or None)


def _path(location: tuple[str | int, ...], value: Any, missing: bool) -> list[str | int]:
    """`location` without the names of a union's members."""
    path = []
    for key in location[: len(location) - missing]:
        if (isinstance(value, dict) and key in value) or (isinstance(value, list) and isinstance(key, int)):
            path.append(key)
            value = value[key]  # type: ignore[index]
    return [*path, *location[len(location) - missing :]]


def documented(kind: type[BaseModel], media: str = "application/json") -> dict[str, Any]:
    """A route's `openapi_extra`."""
    schema = kind.model_json_schema(ref_template="#/components/schemas/{model}")
    return {"requestBody": {"required": True, "content": {media: {"schema": schema}}}}


def hoist_definitions(document: dict[str, Any]) -> dict[str, Any]:
    """Move what `documented` bodies define to where their references point."""
    schemas = document.setdefault("components", {}).setdefault("schemas", {})
    for operation in (operation for path in document["paths"].values() for operation in path.values()):
        for content in operation.get("requestBody", {}).get("content", {}).values():
            schemas |= content["schema"].pop("$defs", {})
    return document
