"""Errors as gRPC status codes and back, so that local and remote services fail alike."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from policyfuzz_services.domain import errors
from policyfuzz_services.domain.errors import OverloadedError
from policyfuzz_services.runtime.logs import events
from policyfuzz_services.runtime.rpc import security

_CODES = {
    errors.NotFoundError: grpc.StatusCode.NOT_FOUND,
    errors.ConflictError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.LimitError: grpc.StatusCode.OUT_OF_RANGE,
    errors.SetupError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.EpisodeError: grpc.StatusCode.ABORTED,
    OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
    errors.PolicyfuzzError: grpc.StatusCode.INTERNAL,
}
_ERRORS = {code: kind for kind, code in _CODES.items() if kind is not errors.PolicyfuzzError}
_PASSING = (grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED)
# How gRPC says that something took the connection, and then did not speak as expected.
_FAILED_GREETING = re.compile(r"last error.*(ssl|tls|socket closed|reset|end of)", re.IGNORECASE)
# Details travel as a header, percent-encoded, and gRPC drops headers beyond 8 KiB.
_DETAIL_BYTES = 2_000
_OWN = "policyfuzz-error"

_log = logging.getLogger(__name__)


@contextmanager
def as_status(context: grpc.ServicerContext, method: str) -> Iterator[None]:
    """On a server: ends the call with the status that stands for an error."""
    try:
        yield
    except grpc.RpcError:
        # Reading a request raises this when the caller has gone, and then nobody is listening.
        context.abort(grpc.StatusCode.CANCELLED, "The call was cancelled.")
    except Exception as error:
        code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), None)
        if code is None:
            _log.exception("%s broke", method)
        elif not isinstance(error, OverloadedError):
            events.info("%s ended with %s: %r", method, code.name, f"{error!s:.300}")
        detail = str(error) if code else f"The service broke: {errors.describe(error)}."
        context.set_trailing_metadata(((_OWN, "1"),))
        cut = detail.encode(errors="replace")[:_DETAIL_BYTES].decode(errors="ignore")
        context.abort(code or grpc.StatusCode.INTERNAL, cut)


@contextmanager
def as_error(peer: str) -> Iterator[None]:
    """On a client: raises the error that a status stands for. `peer` names the other side."""
    try:
        yield
    except grpc.RpcError as error:
        raise _error(error, peer) from error


def _error(status: grpc.RpcError, peer: str) -> errors.PolicyfuzzError:
    code, detail = status.code(), status.details() or ""
    is_own = any(entry[0] == _OWN for entry in status.trailing_metadata() or ())  # type: ignore[index]
    if code == grpc.StatusCode.UNAUTHENTICATED:
        return errors.SetupError(
            f"The token for {peer} is missing or wrong; set {security.TOKEN} to the server's."
        )
    if code == grpc.StatusCode.UNAVAILABLE and not is_own:
        advice = "check the address, and that it is running"
        if _FAILED_GREETING.search(detail):
            advice = f"set {security.AUTHORITY} to its authority if it uses TLS, and only then"
        return errors.UnavailableError(f"Cannot reach {peer}; {advice}.")
    if code in _PASSING and not is_own:
        return errors.UnavailableError(f"There was no answer in time from {peer}.")
    if code == grpc.StatusCode.UNIMPLEMENTED:
        return errors.SetupError(
            f"What answers is not {peer}, or is a release without this call, as for jobs; "
            "check the address, or upgrade the server."
        )
    if code == grpc.StatusCode.RESOURCE_EXHAUSTED and not is_own:
        kind = errors.LimitError if "larger than max" in detail else errors.UnavailableError
        return kind(f"The call to {peer} was refused: {detail}.")
    return _ERRORS.get(code, errors.InfrastructureError)(detail)
