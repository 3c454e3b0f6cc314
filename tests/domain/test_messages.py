"""Records and protos have the same fields, so nothing is lost between embedded and served."""

import dataclasses
import importlib
import pkgutil

import pytest
from pydantic import BaseModel

import policyfuzz_protos.v1
import policyfuzz_services.domain
from policyfuzz_protos.v1 import simulation_pb2
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.monitor import service as monitor
from policyfuzz_services.runtime.rpc.messages import pack

RECORD_OF = {"Job": "Rollout", "AssessResponse": "Assessments"}
# Their fields are read one by one, into no record.
UNPACKED_BY_HAND = {
    *("Advance", "End", "Heartbeat", "Json", "Observations"),
    *("Open", "Reset", "Save", "Start", "Tensor"),
}
# An ordered mapping travels as a list, whose entries carry their keys.
ONLY_IN_MESSAGE = {"InputSpec": {"name"}, "DisturbanceSpec": {"name"}}
# A client may send sentences, which become notices when they are read.
ONLY_IN_MESSAGE["PolicySpec"] = {"cautions"}
ONLY_IN_MESSAGE["CrashRule"] = {"terminated_is_false", "truncated_is_false"}


def modules(package):
    found = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    return [importlib.import_module(module.name) for module in found]


def within(messages):
    for message in messages:
        if not message.GetOptions().map_entry:
            yield message
            yield from within(message.nested_types)


FILES = [m.DESCRIPTOR for m in modules(policyfuzz_protos.v1) if m.__name__.endswith("_pb2")]
MESSAGES = [
    message
    for message in within(m for file in FILES for m in file.message_types_by_name.values())
    if message.name in RECORD_OF or not message.name.endswith(("Request", "Response"))
    if message.name not in UNPACKED_BY_HAND
]
RECORDS = {
    name: value
    for module in [*modules(policyfuzz_services.domain), monitor]
    for name, value in vars(module).items()
    if isinstance(value, type) and value.__module__ == module.__name__
}


@pytest.mark.parametrize("message", MESSAGES, ids=lambda message: message.name)
def test_a_message_has_the_fields_of_its_record(message):
    record = RECORDS[RECORD_OF.get(message.name, message.name)]
    is_model = issubclass(record, BaseModel)
    if is_model:
        fields = [*record.model_fields, *record.model_computed_fields]
    else:
        fields = [f.name for f in dataclasses.fields(record)]
    assert set(message.fields_by_name) - ONLY_IN_MESSAGE.get(message.name, set()) == set(fields)


def test_a_field_that_its_message_lacks_is_an_error():
    class Extended(EnvironmentSpec):
        wind: float | None = None

    with pytest.raises(TypeError, match="EnvironmentSpec has no field 'wind'"):
        pack(simulation_pb2.DescribeRequest, env=Extended(name="mountain-car"))
