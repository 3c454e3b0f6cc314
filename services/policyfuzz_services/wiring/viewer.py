"""Plays a stored test in MuJoCo's viewer, in this process, until the window is closed."""

import os
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from policyfuzz_services.domain.errors import SetupError, WindowClosedError
from policyfuzz_services.domain.records import Needs
from policyfuzz_services.domain.services import Rollout, run_task
from policyfuzz_services.jobs.replay.job import select_tests
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from policyfuzz_services.metrics.store.segments import cases_from_table
from policyfuzz_services.runtime.user_code import CodeAccess
from policyfuzz_services.wiring.workers import embedded_worker


def view_episode(campaign: Path, ids: Sequence[int], code: CodeAccess) -> int:
    """Plays the one test in `ids`, or else the first crash, in a window. Returns the test's id."""
    directory = CampaignDirectory(campaign)
    spec, info = directory.manifest.spec, directory.manifest.environment
    if not info.robot:
        raise SetupError("--view shows robots only; film other environments with --video.")
    if len(test := select_tests(directory, ids)) != 1:
        raise SetupError("--view shows one test; name its id, or none for the first crash.")
    if sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & set(os.environ):
        raise SetupError("--view needs a screen, and there is none here; use --video.")
    case = cases_from_table(test, info)
    with closing(embedded_worker(directory.policies_folder, code)) as simulation:
        rollout = Rollout(
            env=spec.agent_env, policy=spec.agent, cases=case, needs=Needs(trajectories="all")
        )
        results = run_task(simulation.rollout(rollout))
        info.refuse_errors(case, results)
        assert results.trajectories is not None
        environment = simulation.environment(spec.agent_env)
        actions = results.trajectories.actions[1:]
        with environment.on_screen(), suppress(WindowClosedError):
            while True:
                for _ in environment.film(case.inputs[0], int(case.env_seeds[0]), actions):
                    pass
    return int(case.ids[0])
