"""The other spellings of a route's path, and what is said of a route that we lack."""

from remask.gateway.endpoints import ENDPOINTS
from remask.gateway.errors import ApiError

# Every other path asks for a key. `/metrics` checks its own.
_PUBLIC = {"/", "/health", "/health/live", "/ping", "/version", "/openapi.json", "/metrics"}
_UNDER_V1 = {"models", *(path.split("/")[2] for path in ENDPOINTS if path.startswith("/v1/"))}


def canonical(path: str, root_path: str) -> str:
    """A proxy may or may not have removed `root_path`, and a base URL may lack `/v1`."""
    if path.startswith(f"{root_path}/"):
        path = path.removeprefix(root_path)
    if path == "/v1/health":  # as in llama-server
        return "/health"
    return f"/v1{path}" if path.removeprefix("/").partition("/")[0] in _UNDER_V1 else path


def is_public(path: str) -> bool:
    return path in _PUBLIC or path.startswith("/playground/")


def no_route(method: str, path: str, status: int) -> ApiError:
    message = f"Remask has no route {method} {path[:100]}. It serves text generation: "
    return ApiError(status, f"{message}/openapi.json lists the routes", "unknown_url")
