"""Every failure, in OpenAI's shape."""

import logging
import traceback
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

from autodeploy.errors import AutoDeployError, EngineError, OptionError
from autodeploy.serve.encoding import json_response

log = logging.getLogger("autodeploy.serve")
_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


class ApiError(AutoDeployError):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code, self.headers = status, param, code, headers

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        message = str(self).encode(errors="replace").decode()
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    @property
    def response(self) -> Response:
        return json_response(self.body, self.status, self.headers)


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, OptionError) or (isinstance(error, EngineError) and isinstance(error.__cause__, OptionError)):
        return ApiError(400, str(error))
    if isinstance(error, EngineError):
        return ApiError(500, str(error))
    # An exception's own text may quote a prompt.
    log.error("A request raised %s at:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return ApiError(500, f"The server failed with {type(error).__name__}. Its log has the place.")
