"""A new job takes one folder, one line in the registry and its proto message.

The test makes exactly those changes in a copy of the source, and then uses the job as a user would.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet

import policyfuzz
from policyfuzz_services.runtime.rpc.probe import is_serving
from policyfuzz_services.wiring.addresses import DEFAULT_ADDRESSES
from tests.support.ports import free_addresses
from tests.support.waiting import until

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PACKAGES = ("clients", "protos", "services")
FOLDER = {
    "models.py": '''
from typing import Annotated

from policyfuzz_services.domain.model import Count, Model
from policyfuzz_services.jobs.declaration import FileReference, JobParameters
from policyfuzz_services.jobs.options import Option, Options, StoredFolder


class LongestOptions(Options):
    at_most: Annotated[Count, Option("STEPS")] = 150
    """Fail if an episode has more steps."""


class LongestSpec(JobParameters):
    outputs = ("out",)

    campaign: StoredFolder
    """The campaign."""
    out: Annotated[str, Option("FILE")]
    """A file for the number."""
    options: LongestOptions = LongestOptions()


class Longest(Model):
    steps: int
    passed: bool
    file: FileReference
''',
    "__init__.py": '''
from policyfuzz_services.jobs.declaration import Job
from policyfuzz_services.jobs.longest.models import Longest, LongestSpec


class LongestJob(Job[LongestSpec, Longest]):
    """Find the length of a campaign's longest episode."""

    name = "longest"
    spec, result = LongestSpec, Longest
    work, text = "job:longest", "job:lines"

    def exit_status(self, result, flags):
        return 0 if result.passed else 1
''',
    "job.py": """
from pathlib import Path

from policyfuzz_services.jobs.longest.models import Longest
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.runtime.files import write_atomically


def longest(spec, context):
    tables = CampaignDirectory(Path(spec.campaign)).tables(["steps"])
    steps = max(max(table["steps"].to_pylist()) for table in tables)
    write_atomically(Path(spec.out), str(steps).encode())
    return Longest(steps=steps, passed=steps <= spec.options.at_most, file=spec.out)


def lines(result):
    return [f"The longest episode has {result.steps} steps."]
""",
}
MESSAGES = """
message LongestSpec {
  string campaign = 1;
  string out = 2;
  LongestOptions options = 3;
}

message LongestOptions {
  optional int64 at_most = 1;
}
"""


def edit(file, old, new):
    text = file.read_text()
    assert text.count(old) == 1
    file.write_text(text.replace(old, new))


def regenerate_jobs_module(source):
    """Does for jobs.proto what `make protos` does, with the compiler that the tests have."""
    buf = Path(sys.executable).with_name("buf")
    build = [buf, "build", "--exclude-source-info", "--as-file-descriptor-set", "--output=-"]
    files = FileDescriptorSet.FromString(subprocess.check_output(build, cwd=source)).file
    (jobs,) = (file for file in files if file.name.endswith("/jobs.proto"))
    module = source / "protos/policyfuzz_protos/v1/jobs_pb2.py"
    (call,) = re.findall(r"AddSerializedFile\(.*\)", module.read_text())
    edit(module, call, f"AddSerializedFile({jobs.SerializeToString()!r})")


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """The variables under which Python runs a copy of the source with the job `longest`."""
    source = tmp_path_factory.mktemp("source")
    for package in PACKAGES:
        shutil.copytree(ROOT / package, source / package)
    shutil.copy(ROOT / "buf.yaml", source)
    jobs = source / "services/policyfuzz_services/jobs"

    (jobs / "longest").mkdir()
    for name, text in FOLDER.items():
        (jobs / "longest" / name).write_text(text)
    edit(jobs / "registry.py", "_FOLDERS = [\n", '_FOLDERS = [\n    "longest",\n')
    proto = source / "protos/policyfuzz_protos/v1/jobs.proto"
    edit(proto, "  oneof kind {\n", "  oneof kind {\n    LongestSpec longest = 99;\n")
    proto.write_text(proto.read_text() + MESSAGES)

    regenerate_jobs_module(source)
    return os.environ | {"PYTHONPATH": os.pathsep.join(str(source / name) for name in PACKAGES)}


@pytest.fixture
def python(environment, tmp_path):
    """Runs Python on that source, in a folder with the campaign `car`, and returns its output."""
    policyfuzz.run(env="mountain-car", strategy="random", tests=30, out=tmp_path / "car")

    def run(*arguments, status=0):
        command = [sys.executable, *arguments]
        ran = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
        assert ran.returncode == status, ran.stderr
        return ran.stdout

    return run


def longest_episode(folder):
    return max(policyfuzz.Campaign(folder / "car").tests()["steps"].to_pylist())


def test_the_job_has_a_command_and_a_function(python, tmp_path):
    command = ["-m", "policyfuzz", "longest"]
    assert "more steps.  [default: 150]" in python(*command, "--help")
    text = python(*command, "car", "--out=n.txt", "--at-most=10", status=1)
    assert text == f"The longest episode has {longest_episode(tmp_path)} steps.\n"
    call = "import policyfuzz; print(policyfuzz.longest('car', out='n.txt', at_most=200).passed)"
    assert python("-c", call) == "True\n"


def test_the_job_runs_on_a_server(python, environment, tmp_path):
    addresses = dict(zip(DEFAULT_ADDRESSES, free_addresses(6), strict=True))
    address = addresses.pop("campaign")
    serve = ["serve", "all", f"--listen={address}", f"--store={tmp_path / 'store'}", "--workers=1"]
    inner = [f"--{service}={at}" for service, at in addresses.items()]
    command = [sys.executable, "-m", "policyfuzz", *serve, *inner]
    with subprocess.Popen(command, env=environment) as server:
        try:
            until(lambda: server.poll() is not None or is_serving(address))
            flags = ["--out=sub/n.txt", "--at-most=2e2", f"--server={address}", "--json"]
            result = json.loads(python("-m", "policyfuzz", "longest", "car", *flags))
        finally:
            server.terminate()
    steps = longest_episode(tmp_path)
    assert result == {"steps": steps, "passed": True, "file": "sub/n.txt"}
    assert (tmp_path / "sub" / "n.txt").read_text() == str(steps)
