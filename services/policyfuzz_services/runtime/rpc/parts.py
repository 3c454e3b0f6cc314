"""Bulk data that a client sends in several messages.

A stream that broke off can look to a server like one that ended, so its size is stated first.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.errors import LimitError, SetupError
from policyfuzz_services.runtime.rpc.messages import M, chunks


def bundle_parts(kind: type[M], bundle: bytes) -> Iterator[M]:
    make: Any = kind
    yield make(size=len(bundle))
    yield from (make(data=chunk) for chunk in chunks(bundle))


def joined_bundle(requests: Iterator[Any]) -> bytes:
    if (head := next(requests, None)) is None:
        raise SetupError("The upload is empty.")
    parts = (request.data for request in itertools.chain([head], requests))
    return joined(parts, head.size if head.HasField("size") else None, limits.BUNDLE_BYTES)


def joined(parts: Iterable[bytes], stated: int | None, most_bytes: int) -> bytes:
    refuse_beyond(most_bytes, stated or 0)
    kept, size = [], 0
    for part in parts:
        refuse_beyond(most_bytes, size := size + len(part))
        kept.append(part)
    if stated is not None:
        refuse_incomplete(size, stated, "bytes")
    return b"".join(kept)


def refuse_beyond(most_bytes: int, size: int) -> None:
    if size > most_bytes:
        raise LimitError(f"The upload is over the limit of {most_bytes // limits.MIB} MiB.")


def refuse_incomplete(came: int, stated: int, unit: str) -> None:
    if came != stated:
        raise SetupError(f"The stream brought {came} {unit}, but announced {stated}.")
