"""A request's failure, in OpenAI's shape."""

from typing import Any


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def too_long(limit: int, problem: str, param: str) -> ApiError:
    message = f"this model's maximum context length is {limit} tokens, and {problem}"  # harnesses match this
    return ApiError(message, param, code="context_length_exceeded")


def check_length(count: int, limit: int, param: str) -> None:
    if count >= limit:
        raise too_long(limit, f"the prompt has {count}, which leaves no room; shorten `{param}`", param)
