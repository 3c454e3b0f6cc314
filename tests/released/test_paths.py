"""Module paths that released docs and deployment files name keep working."""

import subprocess
import sys

import pytest

from policyfuzz import plugins
from tests.support.ports import free_addresses


def test_a_released_plug_in_imports_the_public_classes():
    from policyfuzz_services.core.environment import Environment, Episodes
    from policyfuzz_services.core.records import Phase
    from policyfuzz_services.core.spec import EnvironmentSpec
    from policyfuzz_services.simulation.mountain_car import MountainCar

    from policyfuzz_services.fuzzer.entries import Entries
    from policyfuzz_services.fuzzer.strategy import Strategy

    for each in (Environment, Episodes, Phase, EnvironmentSpec, Entries, Strategy):
        assert each is getattr(plugins, each.__name__)
    assert issubclass(MountainCar, plugins.Environment)
    with pytest.raises(ModuleNotFoundError):
        __import__("policyfuzz_services.core.nothing")


def test_the_released_health_check_runs():
    command = [sys.executable, "-m", "policyfuzz_services.rpc.probe", *free_addresses(1)]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert (ran.returncode, ran.stderr) == (1, "")
