"""Python records as protobuf messages and back, matched by field name, and bulk data in parts.

A stream that broke off can look to a server like one that ended, so its size is stated first.
"""

import functools
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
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
_MAX_AXES = 16
# The fields that may quote an error.
_ERROR_TEXT_FIELDS = ("errors", "remarks", "cautions", "detail")
# A released bool cannot become optional, so a field NAME_is_false tells its false from unset.
_IS_FALSE = "_is_false"
# Building pydantic's validator for a type is slow.
_type_adapter: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)


def pack(kind: type[M], **fields: Any) -> M:
    """Builds a message from records, arrays and plain values; None leaves a field unset."""
    message = kind()
    _fill_message(message, fields)
    return message


def unpack(kind: type[T], message: Message) -> T:
    """Reads a message from outside as a record of the given type, or raises `SetupError`."""
    name = message.DESCRIPTOR.name
    try:
        return cast(T, _type_adapter(kind).validate_python(_to_python(message, name)))
    except ValidationError as error:
        raise SetupError(f"{name}: {explain_validation_error(error, kind)}") from error


def tensor_to_array(tensor: common_pb2.Tensor, name: str) -> Array:
    """Returns a tensor message as a read-only array, and refuses one whose bytes do not fit."""
    dtype, shape, data = _DTYPES.get(tensor.dtype), tuple(tensor.shape), tensor.data
    if dtype is None:
        raise SetupError(f"The tensor {name!r} is missing, or has the dtype {tensor.dtype!r:.40}.")
    is_valid_shape = len(shape) <= _MAX_AXES and all(0 <= n <= limits.MESSAGE_BYTES for n in shape)
    if not is_valid_shape or math.prod(shape) * dtype.itemsize != len(data):
        raise SetupError(
            f"The tensor {name!r} has {len(data)} bytes, which do not fit {dtype} {shape!r:.80}."
        )
    return np.frombuffer(data, dtype).reshape(shape)


def tensors_to_arrays(tensors: Mapping[str, common_pb2.Tensor]) -> Arrays:
    """Returns a map of tensor messages as arrays, sorted by name."""
    return {name: tensor_to_array(tensors[name], name) for name in sorted(tensors)}


def split_into_chunks(data: bytes) -> Iterator[bytes]:
    """Yields the data in chunks that fit a message; empty data gives one empty chunk."""
    for start in range(0, len(data) or 1, limits.CHUNK_BYTES):
        yield data[start : start + limits.CHUNK_BYTES]


def bundle_messages(kind: Callable[..., M], bundle: bytes) -> Iterator[M]:
    """Yields the messages that upload a bundle: its size, and then its chunks."""
    yield kind(size=len(bundle))
    yield from (kind(data=chunk) for chunk in split_into_chunks(bundle))


def receive_bundle(requests: Iterator[Any]) -> bytes:
    """Returns the bundle that a client uploads in a stream of messages."""
    if (head := next(requests, None)) is None:
        raise SetupError("The upload is empty.")
    parts = (request.data for request in itertools.chain([head], requests))
    return join_parts(parts, head.size if head.HasField("size") else None, limits.BUNDLE_BYTES)


def join_parts(parts: Iterable[bytes], stated: int | None, most_bytes: int) -> bytes:
    """Joins the parts of an upload, and refuses too many bytes or another size than was stated."""
    check_upload_size(most_bytes, stated or 0)
    kept, size = [], 0
    for part in parts:
        check_upload_size(most_bytes, size := size + len(part))
        kept.append(part)
    if stated is not None:
        check_stream_complete(size, stated, "bytes")
    return b"".join(kept)


def check_upload_size(most_bytes: int, size: int) -> None:
    """Raises `LimitError` if an upload's size is over the limit."""
    if size > most_bytes:
        raise LimitError(f"The upload is over the limit of {most_bytes // limits.MIB} MiB.")


def check_stream_complete(received: int, stated: int, unit: str) -> None:
    """Raises `SetupError` if a stream brought another amount than it announced."""
    if received != stated:
        raise SetupError(f"The stream brought {received} {unit}, but announced {stated}.")


@functools.cache
def _is_map(field: FieldDescriptor) -> bool:
    """Returns whether a field is a protobuf map."""
    return field.message_type is not None and field.message_type.GetOptions().map_entry


def _enum_prefix(enum: Any) -> str:
    """Returns the prefix that all the value names of a protobuf enum share."""
    return str(enum.values[0].name).removesuffix("UNSPECIFIED")


def _fill_message(message: Any, value: Any) -> None:
    """Writes a record, an array or a JSON value into an empty message."""
    message.SetInParent()
    if isinstance(message, common_pb2.Tensor):
        message.dtype = _DTYPE_NAMES[value.dtype]
        message.shape.extend(value.shape)
        message.data = value.tobytes()
    elif isinstance(message, common_pb2.Json):
        is_model = isinstance(value, BaseModel)
        message.text = value.model_dump_json() if is_model else json.dumps(value)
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
    """Returns the fields of a model, a dataclass or a dictionary, by name."""
    if isinstance(value, dict):
        return value
    # Without its cached properties.
    kind = type(value)
    if isinstance(value, BaseModel):
        names = [*kind.model_fields, *kind.model_computed_fields]
        return {name: getattr(value, name) for name in names}
    return {name: item for name, item in vars(value).items() if name in kind.__dataclass_fields__}


def _fill_field(message: Any, field: FieldDescriptor, item: Any) -> None:
    """Writes a value into one field of a message, according to the field's type."""
    target = getattr(message, field.name)
    if isinstance(target, Message):
        _fill_message(target, item)
    elif _is_map(field):
        for key, entry in item.items():
            if isinstance(entry, str):
                target[key] = escape_surrogates(entry)
            elif isinstance(entry, int | float) and not isinstance(target[key], Message):
                target[key] = entry
            else:
                _fill_message(target[key], entry)
    elif field.message_type is not None:
        # Ordered mappings travel as lists, since a protobuf map has no order.
        if isinstance(item, dict):
            item = [_fields_of(entry) | {"name": name} for name, entry in item.items()]
        for entry in item:
            _fill_message(target.add(), entry)
    elif field.enum_type is not None:
        setattr(message, field.name, _enum_prefix(field.enum_type) + item.upper())
    elif field.type == field.TYPE_STRING:
        clean = clean_message if field.name in _ERROR_TEXT_FIELDS else escape_surrogates
        if isinstance(target, str):
            setattr(message, field.name, clean(item))
        else:
            target.extend([text and clean(text) for text in item])
    elif hasattr(target, "extend"):
        target.extend(item)
    else:
        setattr(message, field.name, item)


def _to_python(value: Any, name: str) -> Any:
    """Returns a message or a field's value as dictionaries, lists, arrays and plain values."""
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
            fields[field.name] = {key: _to_python(item[key], key) for key in sorted(item)}
        elif (enum := field.enum_type) is not None:
            if item:
                known = enum.values_by_number.get(item)
                word = known.name.removeprefix(_enum_prefix(enum)) if known else str(item)
                fields[field.name] = word.lower()
        elif field.message_type is not None and not isinstance(item, Message):
            fields[field.name] = [_to_python(entry, field.name) for entry in item]
        else:
            fields[field.name] = _to_python(item, field.name)
    for marker in [name for name in fields if name.endswith(_IS_FALSE)]:
        name, is_false = marker.removesuffix(_IS_FALSE), fields.pop(marker)
        if not fields[name]:
            fields[name] = False if is_false else None
    return fields
