"""The client's connection to the syncer. It turns gRPC's failures into Skerry's errors."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import grpc

from skerry.common import documents
from skerry.common.errors import RetryableError, SkerryError
from skerry.common.status import Status
from . import proxy, skerry_pb2_grpc, wire
from . import skerry_pb2 as pb
from .join import Join

_FINAL = {
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.NOT_FOUND,
}
_STATUS_SECONDS = 10.0
_WRONG_CERTIFICATE = ("CERTIFICATE_VERIFY_FAILED", "verification check failed", "not in peer cert")


class Channel:
    def __init__(self, join: Join) -> None:
        self.address = join.address
        credentials = grpc.composite_channel_credentials(
            grpc.ssl_channel_credentials(join.certificate.encode()),
            grpc.access_token_call_credentials(join.token),
        )
        options = [*wire.CHANNEL_OPTIONS, ("grpc.ssl_target_name_override", join.server_name)]
        self._proxy = proxy.variable_for(join.address)
        options.append(("grpc.enable_http_proxy", int(self._proxy is not None)))
        self._channel = grpc.secure_channel(join.address, credentials, options)
        self.stub: Any = skerry_pb2_grpc.SyncerStub(self._channel)

    def close(self) -> None:
        """Closes the connection, which ends every call in progress."""
        self._channel.close()

    def explain(self, error: grpc.RpcError) -> SkerryError:
        details = error.details() or ""
        if error.code() in _FINAL:
            return SkerryError(f"The syncer at {self.address} refused: {details}")
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:
            return SkerryError(f"The syncer at {self.address} is of a Skerry too old for this.")
        if any(sign in details for sign in _WRONG_CERTIFICATE):
            return SkerryError(
                f"The server at {self.address} does not have the certificate in the join file. "
                "Copy join.json from the run directory of that syncer."
            )
        cause = details.rpartition(": ")[2] or error.code().name
        way = f", directly or through {self._proxy}" if self._proxy else ""
        advice = " Many proxies let only port 443 through." if "code 403" in cause else ""
        return RetryableError(f"Cannot reach the syncer at {self.address}{way}: {cause}.{advice}")

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            raise self.explain(error) from None

    def document(self, chunks: Iterable[pb.Chunk]) -> bytes:
        with self.explained():
            return wire.collect(chunks, wire.MAX_DOCUMENT_BYTES).data.tobytes()


def status_at(join: Join) -> Status:
    with contextlib.closing(Channel(join)) as channel:
        answer = channel.document(channel.stub.Status(pb.Empty(), timeout=_STATUS_SECONDS))
    return documents.parse(Status, answer, "The syncer's status")
