"""The private gRPC service. Its messages are envelopes, so it has no .proto file."""

from typing import Any

import grpc

SERVICE = "leaselet.internal.Links"


class LinksStub:
    def __init__(self, channel: grpc.Channel | grpc.aio.Channel) -> None:
        # One ordered, two-way link. The caller opens with Hello, or with Register if it is joining.
        self.open: Any = channel.stream_stream(f"/{SERVICE}/Open")
        # One Ask and its Answer.
        self.exchange: Any = channel.unary_unary(f"/{SERVICE}/Exchange")
