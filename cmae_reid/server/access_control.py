"""Authentication, origin checks and the size limit. A request is rejected before its body is read."""

import secrets

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

MAX_REQUEST_BYTES = 16 << 20
OPEN_PATHS = ("/", "/health", "/docs", "/openapi.json")  # These responses contain no gallery data.


def _is_cross_origin(headers: Headers) -> bool:
    """Browsers set these two headers, and a page cannot change them."""
    if headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
        return True
    return "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")


class AccessControlMiddleware:
    """ASGI middleware."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self.app, self.token = app, token

    def _has_token(self, headers: Headers) -> bool:
        scheme, _, provided = headers.get("authorization", "").partition(" ")
        return scheme.lower() == "bearer" and secrets.compare_digest(provided.encode(), self.token.encode())

    def _check_request(self, scope: Scope) -> tuple[int, str] | None:
        headers = Headers(scope=scope)
        if scope["method"] == "GET" and scope["path"] in OPEN_PATHS:
            return None
        if _is_cross_origin(headers):
            return 403, "A page from another origin may not use this server."
        if not self._has_token(headers):
            problem = "The token is wrong" if "authorization" in headers else "A token is required"
            return 401, f"{problem}. Give the server's token, as the header Authorization: Bearer TOKEN."
        if "transfer-encoding" in headers:
            return 411, "Give the request's Content-Length."
        if int(headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
            return 413, f"A request may have at most {MAX_REQUEST_BYTES >> 20} MiB."
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._check_request(scope) if scope["type"] == "http" else None
        if refusal is None:
            return await self.app(scope, receive, send)
        status, detail = refusal
        headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
        await JSONResponse({"detail": detail}, status, headers)(scope, receive, send)
