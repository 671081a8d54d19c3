"""The cluster's token, which every RPC must carry."""

import hmac
from collections.abc import Awaitable, Callable
from typing import Any

import grpc


def credentials(token: str) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {token}"),)


class TokenCheck(grpc.aio.ServerInterceptor):
    """Runs before a request is even parsed."""

    def __init__(self, token: str) -> None:
        self._expected = f"Bearer {token}".encode()

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        for key, value in details.invocation_metadata or ():
            if (
                key == "authorization"
                and isinstance(value, str)
                and hmac.compare_digest(value.encode(), self._expected)
            ):
                return await continuation(details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(_requests: object, context: Any) -> Any:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, "send the cluster's token as 'authorization: Bearer <token>'")
