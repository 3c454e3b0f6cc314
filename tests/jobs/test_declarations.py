"""Each job's command, Python function and proto message agree with its declaration."""

import inspect
import typing

import pytest
from pydantic import BaseModel

import policyfuzz
from policyfuzz.cli import main
from policyfuzz_protos.v1 import jobs_pb2
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.jobs.registry import JOBS
from policyfuzz_services.runtime.rpc.messages import pack, unpack

each_job = pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)


def command_of(job):
    command = main
    for word in (job.command or job.name).split():
        command = command.commands[word]
    return command


def test_the_proto_has_a_field_for_each_job_and_no_other():
    assert {field.name for field in jobs_pb2.JobSpec.DESCRIPTOR.oneofs_by_name["kind"].fields} == {
        *JOBS
    }


@each_job
def test_the_proto_message_has_the_fields_of_the_spec_and_of_its_options(job):
    message = jobs_pb2.JobSpec.DESCRIPTOR.fields_by_name[job.name].message_type
    assert {*message.fields_by_name} == {*job.spec.model_fields}
    if "options" in message.fields_by_name:
        options = message.fields_by_name["options"].message_type
        assert {*options.fields_by_name} == {*job.options.model_fields}


@pytest.mark.parametrize("name", [name for name, job in JOBS.items() if job.options.model_fields])
def test_options_that_a_grpc_client_leaves_out_get_the_declared_defaults(name):
    options = JOBS[name].options
    message = getattr(jobs_pb2, options.__name__)
    assert unpack(options, message()) == options()
    assert unpack(options, pack(message, **dict(options()))) == options()


@each_job
def test_the_functions_that_a_job_names_exist(job):
    for function in filter(None, [job.work, job.text, job.section, job.builder]):
        assert callable(job.load(function))
    assert typing.get_type_hints(job.load(job.work))["return"] is job.result


@each_job
def test_every_parameter_has_help_a_flag_and_a_typed_keyword(job):
    flags = {param.name: param for param in command_of(job).params}
    signature = inspect.signature(getattr(policyfuzz, job.name))
    for parameter in job.parameters():
        assert parameter.help
        if parameter.option.command == "flag":
            assert flags[parameter.name].opts == [parameter.flag]
            assert flags[parameter.name].help.startswith(parameter.help)
        if parameter.option.python:
            assert parameter.keyword in signature.parameters
    for keyword in signature.parameters.values():
        assert keyword.kind != keyword.VAR_KEYWORD
        assert keyword.annotation not in (keyword.empty, typing.Any)
    returned = typing.get_args(signature.return_annotation) or [signature.return_annotation]
    assert issubclass(returned[0], BaseModel)


def test_the_help_shows_the_models_default(cli):
    held_out = JOBS["repair"].options().held_out
    assert f"[default: {held_out}]" in " ".join(cli("repair", "--help").stdout.split())
    assert inspect.signature(policyfuzz.repair).parameters["held_out"].default == held_out


def test_flags_and_keywords_give_the_same_spec(cli, monkeypatch):
    specs = []

    def record(request, _listener):
        specs.append(request.build(None))
        raise SetupError("That is far enough.")

    monkeypatch.setattr("policyfuzz.embedded.run_job", record)
    flags = ["--cases=1e2", "--nominal=wind=0", "--nominal=mass=a=b", "--seed=3"]
    cli("triage", "~/car", *flags, status=2)
    with pytest.raises(SetupError, match="far enough"):
        policyfuzz.triage("~/car", cases=100, nominal={"wind": "0", "mass": "a=b"}, seed=3)
    assert specs[0] == specs[1]
    assert specs[0].options.cases == 100 and "~" not in specs[0].campaign


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["triage", "car", "--video=a.gif"], "--video goes only with --replay"),
        (["triage", "car", "--replay=1", "--cases=5"], "--replay does not go with --cases"),
        (["triage", "car", "--nominal=wind"], "NAME=VALUE"),
        (["triage", "car", "--detach"], "--server"),
        (["replay", "car", "first"], "whole number"),
        (["replay", "car", "3", "--all"], "neither ids"),
        (["replay", "car", "--view", "--all"], "--view goes with none"),
        (["repair", "car", "--method=best"], "'practice'"),
        (["regress", "car"], "--agent"),
        (["regress", "car", "--agent=a.zip", "--env-seed=some"], "whole number or vary"),
        (["estimate", ".", "--horizon=5"], "fixes horizon"),
        (["report"], "DIR"),
    ],
)
def test_a_wrong_argument_is_refused_before_any_work(cli, arguments, cause):
    assert cause in cli(*arguments, "--json", status=2).json["error"]


def test_a_misspelt_keyword_gets_a_suggestion():
    with pytest.raises(SetupError, match="did you mean 'at_most'"):
        policyfuzz.estimate(env="mountain-car", atmost=0.1)


def test_a_functions_out_stores_the_result_as_the_flag_does(tmp_path):
    result = policyfuzz.estimate(env="mountain-car", tests=20, workers=1, out=tmp_path / "rate")
    assert result.folder == str(tmp_path / "rate")
    assert (tmp_path / "rate" / "signoff" / "estimate.json").is_file()
