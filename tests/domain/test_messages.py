"""Records and protos have the same fields, so nothing is lost between embedded and served."""

import dataclasses
import importlib
import pkgutil
import sys
from collections import defaultdict
from pathlib import Path

import pytest
from pydantic import BaseModel

import policyfuzz_protos.v1
import policyfuzz_services
from policyfuzz_protos.v1 import simulation_pb2
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.runtime.rpc.messages import pack

RECORD_OF = {
    "AssessResponse": "Assessments",
    "Claim": "CrashClaim",
    "Job": "Rollout",
    "Plan": "StrategyPlan",
    "Shots": "FrameSelection",
}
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


def field_names(record):
    if issubclass(record, BaseModel):
        return {*record.model_fields, *record.model_computed_fields}
    return {field.name for field in dataclasses.fields(record)}


@pytest.fixture(scope="module")
def records():
    """The models and dataclasses that the services' gRPC modules have loaded, by name."""
    root = Path(policyfuzz_services.__file__).parent
    for file in root.rglob("wire.py"):
        importlib.import_module(".".join(file.relative_to(root.parent).with_suffix("").parts))
    by_name = defaultdict(list)
    for name, module in list(sys.modules.items()):
        if name.startswith(f"{root.name}."):
            for value in vars(module).values():
                is_defined_here = isinstance(value, type) and value.__module__ == name
                if is_defined_here and (
                    issubclass(value, BaseModel) or dataclasses.is_dataclass(value)
                ):
                    by_name[value.__name__].append(value)
    return by_name


@pytest.mark.parametrize("message", MESSAGES, ids=lambda message: message.name)
def test_a_message_has_the_fields_of_its_record(records, message):
    candidates = records[RECORD_OF.get(message.name, message.name)]
    fields = set(message.fields_by_name) - ONLY_IN_MESSAGE.get(message.name, set())
    # Of several classes with one name, the record is the one that shares the most fields.
    record = max(candidates, key=lambda candidate: len(fields & field_names(candidate)))
    assert fields == field_names(record)


def test_a_field_that_its_message_lacks_is_an_error():
    class Extended(EnvironmentSpec):
        wind: float | None = None

    with pytest.raises(TypeError, match="EnvironmentSpec has no field 'wind'"):
        pack(simulation_pb2.DescribeRequest, env=Extended(name="mountain-car"))
