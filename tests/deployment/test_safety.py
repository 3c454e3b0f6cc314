"""What a stack with a token and TLS refuses, and that it serves on afterwards."""

import base64
import json
import os
import pickle
import zipfile
from contextlib import ExitStack, closing
from types import SimpleNamespace
from unittest import mock

import grpc
import numpy as np
import onnx
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from policyfuzz import Server
from policyfuzz_protos.v1 import campaign_pb2, campaign_pb2_grpc, simulation_pb2_grpc
from policyfuzz_protos.v1.simulation_pb2 import PlayRequest
from policyfuzz_services.agent.bundle import Bundle
from policyfuzz_services.agent.conversion.convert import function_bundle
from policyfuzz_services.campaign.wire import RemoteCampaigns
from policyfuzz_services.domain import limits
from policyfuzz_services.domain.errors import LimitError, SetupError, UnavailableError
from policyfuzz_services.domain.records import Cases
from policyfuzz_services.domain.spec import CampaignSpec, EnvironmentSpec
from policyfuzz_services.metrics.wire import RemoteMetrics
from policyfuzz_services.runtime.files import bundled_agents
from policyfuzz_services.runtime.rpc.channels import Connection
from policyfuzz_services.runtime.rpc.messages import pack
from policyfuzz_services.simulation.wire import RemoteSimulation
from policyfuzz_services.wiring.addresses import DEFAULT_ADDRESSES
from policyfuzz_services.wiring.served import Deployment, run_service
from tests.deployment.scenarios import BRIEF
from tests.support.ports import free_addresses

TINY = BRIEF | {"tests": 10}


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """All services in this process. After all the tests, a campaign must still run."""
    folder, authority = tmp_path_factory.mktemp("stack"), trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    files = {"CA": authority.cert_pem, "CERT": issued.cert_chain_pems[0]}
    environment = {"POLICYFUZZ_TOKEN": "open-sesame"}
    for name, pem in (files | {"KEY": issued.private_key_pem}).items():
        pem.write_to_path(folder / name)
        environment[f"POLICYFUZZ_TLS_{name}"] = str(folder / name)
    addresses = dict(zip(DEFAULT_ADDRESSES, free_addresses(len(DEFAULT_ADDRESSES)), strict=True))
    deployment = Deployment(
        listen=addresses["campaign"],
        addresses=addresses,
        store=folder / "store",
        workers=1,
        allow_env=["mountain-car", "FrozenLake-*", "Hopper-*", "CartPole-*", "*:*"],
        allow_text=["map_name"],
    )
    with ExitStack() as opened:
        with mock.patch.dict(os.environ, environment):
            opened.enter_context(run_service("all", deployment))
            server = opened.enter_context(Server(deployment.listen))
        yield SimpleNamespace(
            server=deployment.listen,
            addresses=addresses,
            folder=deployment.store,
            environment=environment,
        )
        assert server.watch(server.submit(**TINY).id).status == "finished"


@pytest.fixture
def connect(stack, monkeypatch):
    """Connects to a service with the right secrets."""
    for name in ("POLICYFUZZ_TOKEN", "POLICYFUZZ_TLS_CA"):
        monkeypatch.setenv(name, stack.environment[name])
    with ExitStack() as opened:
        yield lambda name: opened.enter_context(closing(Connection(name, stack.addresses[name])))


@pytest.fixture
def trap(tmp_path):
    """A pickle, and the folder that it makes if anything loads it."""

    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    yield pickle.dumps(Trap())
    assert not (tmp_path / "sprung").exists()
    pickle.loads(pickle.dumps(Trap()))
    assert (tmp_path / "sprung").exists()


def car(**settings):
    return CampaignSpec(env="mountain-car", strategy="random", **settings)


def refusal(call):
    with pytest.raises(grpc.RpcError) as refused:
        call()
    return refused.value.code().name, refused.value.details()


@pytest.mark.parametrize("token", ["", "open-sesam"])
def test_a_wrong_token_is_refused(cli, stack, connect, monkeypatch, token):
    monkeypatch.setenv("POLICYFUZZ_TOKEN", token)
    assert "set POLICYFUZZ_TOKEN" in cli("list", f"--server={stack.server}", status=2).stderr


def test_without_the_token_every_service_answers_only_health_checks(stack, connect):
    for name in stack.addresses:
        channel = connect(name).channel
        check = health_pb2_grpc.HealthStub(channel).Check
        assert check(health_pb2.HealthCheckRequest(), timeout=60).status == 1
        services = ProtoReflectionDescriptorDatabase(channel).get_services
        assert refusal(services)[0] == "UNAUTHENTICATED"


def test_a_client_must_speak_tls_and_trust_the_certificate(stack, connect, monkeypatch, tmp_path):
    trustme.CA().cert_pem.write_to_path(tmp_path / "other")
    for authority in ("", str(tmp_path / "other")):
        monkeypatch.setenv("POLICYFUZZ_TLS_CA", authority)
        with Server(stack.server) as server, pytest.raises(UnavailableError, match="TLS_CA"):
            server.summaries()


@pytest.mark.slow
def test_a_malicious_pickle_is_never_loaded(cli, stack, connect, trap, tmp_path):
    with zipfile.ZipFile(tmp_path / "model.zip", "w") as model:
        field = {":type:": "<class 'type'>", ":serialized:": base64.b64encode(trap).decode()}
        model.writestr("data", json.dumps({"policy_class": field}))
        model.writestr("policy.pth", trap)
    submit = ["submit", "--env=mountain-car", "--agent=model.zip", f"--server={stack.server}"]
    assert "model.zip" in cli(*submit, status=2).stderr

    campaigns = RemoteCampaigns(connect("campaign"))
    for data in (trap, (tmp_path / "model.zip").read_bytes()):
        with pytest.raises(SetupError, match="policyfuzz bundle"):
            campaigns.upload(data)
        assert_agent_refuses(connect, data, "policyfuzz bundle")


def assert_agent_refuses(connect, data, message):
    """Goes round the front door, by storing the policy with the metrics service."""
    agent = {"policy": RemoteMetrics(connect("metrics")).put_policy(data)}
    with pytest.raises(SetupError, match=message):
        RemoteCampaigns(connect("campaign")).submit(car(agent=agent))


def with_weights_in_a_file():
    bundle = Bundle.from_bytes(bundled_agents()["mountain-car-ppo"].read_bytes())
    model = onnx.ModelProto.FromString(bundle.graph)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "weights.bin")
    model.graph.initializer[0].ClearField("raw_data")
    return Bundle(bundle.description, model.SerializeToString())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: function_bundle("math:floor"), "names Python code"),
        (with_weights_in_a_file, "in another file"),
    ],
)
def test_a_bundle_names_neither_code_nor_files(connect, make, message):
    with pytest.raises(SetupError, match=message):
        RemoteCampaigns(connect("campaign")).upload(make().to_bytes())
    assert_agent_refuses(connect, make().to_bytes(), message)


def varying(**target):
    return {"name": "Hopper-v5", "inputs": {"x": {"choices": [1, "model.xml"], **target}}}


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ("this:CartPole-v1", "names Python code"),
        ("rules.py:make", "names Python code"),
        ({"name": "CartPole-v1", "wrappers": ["copy:copy"]}, "names Python code"),
        ({"name": "CartPole-v1", "crash": {"function": "math:floor"}}, "names Python code"),
        ({"name": "CartPole-v1", "descriptor": "math:floor"}, "names Python code"),
        ("Acrobot-v1", "--allow-env"),
        ({"name": "Hopper-v5", "arguments": {"xml_file": "./model.xml"}}, "'xml_file'"),
        ({"name": "Hopper-v5", "arguments": {"a": [{"b": "c.D"}]}}, "'a.b'.*--allow-text"),
        (varying(argument="xml_file"), "--allow-text"),
        (varying(option="file"), "--allow-text"),
        (varying(attribute="fullpath"), "--allow-text"),
        (varying(attribute="step.__func__.x"), "private attribute"),
    ],
)
def test_an_environment_names_no_code_and_no_path(connect, env, message):
    with pytest.raises(SetupError, match=message):
        RemoteCampaigns(connect("campaign")).submit(CampaignSpec(env=env))


def test_numbers_and_allowed_text_reach_the_environment(connect):
    arguments = {"map_name": "8x8", "is_slippery": False}
    env = EnvironmentSpec(name="FrozenLake-v1", arguments=arguments, crash="truncated")
    (observation,) = RemoteSimulation(connect("simulation")).describe(env).spaces.observations
    assert list(observation.choices) == [64]


def test_a_path_outside_the_store_is_refused(stack, connect, tmp_path):
    campaigns = RemoteCampaigns(connect("campaign"))
    for name in ("../../escaped", str(tmp_path / "escaped"), "../policies"):
        with pytest.raises(SetupError, match="plain folder name"):
            campaigns.submit(car(tests=1, force=True), name)
        with pytest.raises(SetupError, match="plain folder name"):
            list(campaigns.download(name))
        with pytest.raises(SetupError, match="SHA-256"):
            campaigns.submit(car(agent={"policy": name}))
    assert not list(stack.folder.parent.rglob("escaped")) + list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "damage", [{"data": b"short"}, {"dtype": "object"}, {"shape": [2**40]}, {"dtype": "int64"}]
)
def test_a_malformed_tensor_is_refused_by_name(connect, damage):
    cases = Cases.of(np.array([[-0.5, 0.0]]))
    request = pack(PlayRequest, reset={"env": EnvironmentSpec(name="mountain-car"), "cases": cases})
    request.reset.cases.inputs.MergeFrom(type(request.reset.cases.inputs)(**damage))
    connection = connect("simulation")
    play = simulation_pb2_grpc.SimulationServiceStub(connection.channel).Play
    code, detail = refusal(lambda: list(play(iter([request]), metadata=connection.metadata())))
    assert (code, "'inputs'" in detail) == ("INVALID_ARGUMENT", True)


def test_an_oversized_upload_message_or_batch_is_refused(stack, connect):
    connection = connect("campaign")
    announced = [campaign_pb2.UploadRequest(size=limits.BUNDLE_BYTES + 1)]
    with pytest.raises(LimitError, match="1024 MiB"):
        connection.call(
            campaign_pb2_grpc.CampaignServiceStub(connection.channel).Upload, iter(announced)
        )

    trusted = grpc.ssl_channel_credentials((stack.folder.parent / "CA").read_bytes())
    with closing(grpc.secure_channel(stack.server, trusted)) as unlimited:
        upload = campaign_pb2_grpc.CampaignServiceStub(unlimited).Upload
        whole = [campaign_pb2.UploadRequest(data=bytes(limits.MESSAGE_BYTES + 1))]
        code, _ = refusal(lambda: upload(iter(whole), metadata=connection.metadata()))
    assert code == "RESOURCE_EXHAUSTED"

    with pytest.raises(LimitError, match="A batch holds"):
        RemoteSimulation(connect("simulation")).sample(
            EnvironmentSpec(name="mountain-car"), 10**9, 0
        )


@pytest.mark.parametrize(
    ("variables", "listen", "message"),
    [
        ({}, "0.0.0.0", "set POLICYFUZZ_TOKEN, or pass --allow-anonymous"),
        ({"POLICYFUZZ_TOKEN": " "}, "[::]", "--allow-anonymous"),
        ({"POLICYFUZZ_TOKEN": "two words"}, "127.0.0.1", "without spaces"),
        ({"POLICYFUZZ_TLS_CERT": "cert.pem"}, "127.0.0.1", "set both"),
        ({"POLICYFUZZ_TLS_CERT": "a", "POLICYFUZZ_TLS_KEY": "b"}, "127.0.0.1", "PEM files"),
        ({"POLICYFUZZ_TLS_CA": "missing.pem"}, "127.0.0.1", "a PEM file"),
    ],
)
def test_an_unsafe_or_broken_set_up_does_not_serve(cli, monkeypatch, variables, listen, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    unused, simulation = free_addresses(2)
    options = [f"--listen={listen}:{unused.rpartition(':')[2]}", f"--simulation={simulation}"]
    assert message in cli("serve", "fuzzer", *options, status=2).stderr
