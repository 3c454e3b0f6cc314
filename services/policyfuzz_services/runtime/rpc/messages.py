"""Python records as protobuf messages and back, matched by field name.

Bulk data that a client sends in several messages.

A stream that broke off can look to a server like one that ended, so its size is stated first.
"""

import functools
import itertools
import json
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, TypeVar, cast

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message
from pydantic import BaseModel, TypeAdapter, ValidationError

from policyfuzz_protos.v1 import common_pb2
from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array, Arrays
from policyfuzz_services.domain.errors import LimitError, SetupError
from policyfuzz_services.domain.model import explain_validation_error
from policyfuzz_services.domain.text import clean_message, escape_surrogates

M = TypeVar("M", bound=Message)
T = TypeVar("T")

_DTYPES = {
    name: np.dtype(name).newbyteorder("<")
    for name in (
        "bool",
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
        *(f"float{bits}" for bits in (16, 32, 64)),
    )
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_MOST_AXES = 16
# The fields that may quote an error.
_MESSAGES = ("errors", "remarks", "cautions", "detail")
# A released bool cannot become optional, so a field NAME_is_false tells its false from unset.
_IS_FALSE = "_is_false"


def pack(kind: type[M], **fields: Any) -> M:
    """Builds a message from records, arrays and plain values; None leaves a field unset."""
    message = kind()
    _fill(message, fields)
    return message


def unpack(kind: type[T], message: Message) -> T:
    """Reads a message from outside as a record, or refuses it."""
    adapter = _adapter(cast(Hashable, kind))
    try:
        record: T = adapter.validate_python(_value(message, message.DESCRIPTOR.name))
    except ValidationError as error:
        raise SetupError(
            f"{message.DESCRIPTOR.name}: {explain_validation_error(error, kind)}"
        ) from error
    return record


def tensor_to_array(tensor: common_pb2.Tensor, name: str) -> Array:
    """The result is read-only."""
    dtype, shape, data = _DTYPES.get(tensor.dtype), tuple(tensor.shape), tensor.data
    if dtype is None:
        raise SetupError(f"The tensor {name!r} is missing, or has the dtype {tensor.dtype!r:.40}.")
    sound = len(shape) <= _MOST_AXES and all(0 <= size <= limits.MESSAGE_BYTES for size in shape)
    if not sound or math.prod(shape) * dtype.itemsize != len(data):
        raise SetupError(
            f"The tensor {name!r} has {len(data)} bytes, which do not fit {dtype} {shape!r:.80}."
        )
    return np.frombuffer(data, dtype).reshape(shape)


def tensors_to_arrays(tensors: Mapping[str, common_pb2.Tensor]) -> Arrays:
    return {name: tensor_to_array(tensors[name], name) for name in sorted(tensors)}


def split_into_chunks(data: bytes) -> Iterator[bytes]:
    """Yields at least one."""
    for start in range(0, len(data) or 1, limits.CHUNK_BYTES):
        yield data[start : start + limits.CHUNK_BYTES]


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


@functools.cache
def _is_map(field: FieldDescriptor) -> bool:
    return field.message_type is not None and field.message_type.GetOptions().map_entry


def _prefix(enum: Any) -> str:
    return str(enum.values[0].name).removesuffix("UNSPECIFIED")


def _fill(message: Any, value: Any) -> None:
    message.SetInParent()
    if isinstance(message, common_pb2.Tensor):
        message.dtype = _DTYPE_NAMES[value.dtype]
        message.shape.extend(value.shape)
        message.data = value.tobytes()
    elif isinstance(message, common_pb2.Json):
        message.text = (
            value.model_dump_json() if isinstance(value, BaseModel) else json.dumps(value)
        )
    else:
        fields = message.DESCRIPTOR.fields_by_name
        for name, item in _fields_of(value).items():
            if name not in fields:
                raise TypeError(f"The message {message.DESCRIPTOR.name} has no field {name!r}.")
            if item is False and name + _IS_FALSE in fields:
                setattr(message, name + _IS_FALSE, True)
            elif item is not None:
                _fill_field(message, fields[name], item)


def _fields_of(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    # Without its cached properties.
    kind = type(value)
    if isinstance(value, BaseModel):
        names = [*kind.model_fields, *kind.model_computed_fields]
        return {name: getattr(value, name) for name in names}
    return {name: item for name, item in vars(value).items() if name in kind.__dataclass_fields__}


def _fill_field(message: Any, field: FieldDescriptor, item: Any) -> None:
    target = getattr(message, field.name)
    if isinstance(target, Message):
        _fill(target, item)
    elif _is_map(field):
        for key, entry in item.items():
            if isinstance(entry, str):
                target[key] = escape_surrogates(entry)
            elif isinstance(entry, int | float) and not isinstance(target[key], Message):
                target[key] = entry
            else:
                _fill(target[key], entry)
    elif field.message_type is not None:
        # Ordered mappings travel as lists, since a protobuf map has no order.
        is_named = isinstance(item, dict)
        for entry in [_fields_of(v) | {"name": k} for k, v in item.items()] if is_named else item:
            _fill(target.add(), entry)
    elif field.enum_type is not None:
        setattr(message, field.name, _prefix(field.enum_type) + item.upper())
    elif field.type == field.TYPE_STRING:
        fit = clean_message if field.name in _MESSAGES else escape_surrogates
        if isinstance(target, str):
            setattr(message, field.name, fit(item))
        else:
            target.extend([text and fit(text) for text in item])
    elif hasattr(target, "extend"):
        target.extend(item)
    else:
        setattr(message, field.name, item)


def _value(value: Any, name: str) -> Any:
    if isinstance(value, common_pb2.Tensor):
        return tensor_to_array(value, name)
    if isinstance(value, common_pb2.Json):
        try:
            return json.loads(value.text)
        except (ValueError, RecursionError) as error:
            raise SetupError(f"{name!r} should hold one JSON document.") from error
    if not isinstance(value, Message):
        return list(value) if hasattr(value, "extend") else value
    fields: dict[str, Any] = {}
    for field in value.DESCRIPTOR.fields:
        if field.has_presence and not value.HasField(field.name):
            continue
        item = getattr(value, field.name)
        if _is_map(field):
            fields[field.name] = {key: _value(item[key], key) for key in sorted(item)}
        elif field.enum_type is not None:
            if item:
                known = field.enum_type.values_by_number.get(item)
                word = known.name.removeprefix(_prefix(field.enum_type)) if known else str(item)
                fields[field.name] = word.lower()
        elif field.message_type is not None and not isinstance(item, Message):
            fields[field.name] = [_value(entry, field.name) for entry in item]
        else:
            fields[field.name] = _value(item, field.name)
    for marker in [name for name in fields if name.endswith(_IS_FALSE)]:
        name, is_false = marker.removesuffix(_IS_FALSE), fields.pop(marker)
        fields[name] = fields[name] or (False if is_false else None)
    return fields


def bundle_messages(kind: type[M], bundle: bytes) -> Iterator[M]:
    make: Any = kind
    yield make(size=len(bundle))
    yield from (make(data=chunk) for chunk in split_into_chunks(bundle))


def receive_bundle(requests: Iterator[Any]) -> bytes:
    if (head := next(requests, None)) is None:
        raise SetupError("The upload is empty.")
    parts = (request.data for request in itertools.chain([head], requests))
    return join_parts(parts, head.size if head.HasField("size") else None, limits.BUNDLE_BYTES)


def join_parts(parts: Iterable[bytes], stated: int | None, most_bytes: int) -> bytes:
    check_upload_size(most_bytes, stated or 0)
    kept, size = [], 0
    for part in parts:
        check_upload_size(most_bytes, size := size + len(part))
        kept.append(part)
    if stated is not None:
        check_stream_complete(size, stated, "bytes")
    return b"".join(kept)


def check_upload_size(most_bytes: int, size: int) -> None:
    if size > most_bytes:
        raise LimitError(f"The upload is over the limit of {most_bytes // limits.MIB} MiB.")


def check_stream_complete(came: int, stated: int, unit: str) -> None:
    if came != stated:
        raise SetupError(f"The stream brought {came} {unit}, but announced {stated}.")
