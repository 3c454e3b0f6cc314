"""The compose stack, under a project name and ports of its own."""

import json
import os
import secrets
import subprocess
from pathlib import Path

from tests.deployment.scenarios import LOADED
from tests.support.ports import free_addresses
from tests.support.stack import total

ROOT = Path(__file__).parents[2]
# From inside, since Docker Desktop has no route to a container. Bash starts faster than Python.
_SCRAPE = r"exec 3<>/dev/tcp/127.0.0.1/9464; printf 'GET / HTTP/1.0\r\n\r\n' >&3; cat <&3"


def docker(*arguments, **options):
    command = ["docker", *map(str, arguments)]
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, **options).stdout


def inspect(container):
    return json.loads(docker("inspect", container))[0]


def measured(container, metric, **labels):
    page = docker("exec", container, "bash", "-c", _SCRAPE).partition("\n\n")[2]
    return total(page, metric, **labels)


class Containers:
    def __init__(self):
        self.server, self.dashboard = free_addresses(2)
        self.token = secrets.token_hex(16)
        self.replicas = {"simulation": 2, "fuzzer": 2}
        self._environment = {
            "COMPOSE_PROJECT_NAME": f"policyfuzz-test-{secrets.token_hex(3)}",
            "POLICYFUZZ_IMAGE": "policyfuzz:test",
            "POLICYFUZZ_PORT": self.server.rpartition(":")[2],
            "POLICYFUZZ_DASHBOARD_PORT": self.dashboard.rpartition(":")[2],
            "POLICYFUZZ_TOKEN": self.token,
            "POLICYFUZZ_WORKERS": "1",
            "POLICYFUZZ_ENV_DIR": str(Path(__file__).with_name("own_environments")),
            "POLICYFUZZ_LOAD_ENV": " ".join(LOADED),
        }

    def compose(self, *arguments):
        return docker("compose", *arguments, cwd=ROOT, env=os.environ | self._environment)

    def up(self, *options):
        scales = [f"--scale={service}={count}" for service, count in self.replicas.items()]
        self.compose("up", "--detach", *scales, *options)

    def of(self, service):
        return self.compose("ps", "--all", "--quiet", service).split()
