"""Drafts a campaign file for an environment, with the mild disturbances that suit it."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from policyfuzz.starting.draft import Draft
from policyfuzz_services.agent.conversion.target import Describe
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.robot import QUADRUPED, ROBOT
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.runtime import quadruped

_LEGGED = (
    "Hopper",
    "Walker2d",
    "HalfCheetah",
    "Ant",
    "Humanoid",
    "BipedalWalker",
    "bipedal-walker",
)
_USUAL_HORIZON = 1_000
_DEFAULTS = {"crash": "terminated", "horizon": _USUAL_HORIZON}


def environment_draft(name: str, agent: Path | str | None, describe: Describe) -> Draft:
    draft = Draft({"name": name}, agent)
    if name == ROBOT:
        raise SetupError("For a robot, name its deployment file, or start from examples/robots.")
    if name == QUADRUPED:
        draft.env |= {
            "robot": {"command": quadruped.ROBOT["command"]},
            "disturbances": quadruped.DISTURBANCES,
        }
        draft.example_requirement, draft.agent = (
            "level: always(tilt < 0.4)",
            agent or quadruped.AGENT,
        )
        return draft
    if ":" in name:
        # This names code, which init does not run, so its own time limit is unknown.
        _fill_in(draft, "crash")
        draft.env["horizon"] = _USUAL_HORIZON
        draft.guesses["horizon"] = (
            f"Episodes are cut off after {_USUAL_HORIZON:,} steps, which hides any later failure. "
            "If the environment has a time limit, delete env.horizon."
        )
        draft.env["disturbances"] = {"lag": _candidates(name, _USUAL_HORIZON)["lag"]}
        return draft
    errors = []
    for keys in ((), ("crash",), ("horizon",), ("crash", "horizon")):
        try:
            info = describe(
                EnvironmentSpec.parse(draft.env | {k: _DEFAULTS[k] for k in keys}, name)
            )
        except SetupError as error:
            errors.append(error)
            continue
        _fill_in(draft, *keys)
        break
    else:
        raise errors[0]
    draft.agent, accepted = agent or info.default_agent, {}
    for label, each in _candidates(name, info.horizon).items():
        with suppress(SetupError):
            describe(EnvironmentSpec.parse(draft.env | {"disturbances": {label: each}}, name))
            accepted[label] = each
    draft.env["disturbances"] = accepted
    return draft


def _fill_in(draft: Draft, *keys: str) -> None:
    """Sets the keys that the environment does not settle."""
    draft.env |= {key: _DEFAULTS[key] for key in keys}
    if "crash" in keys:
        draft.guesses["crash"] = (
            "An episode that terminates is taken for a failure, and one that runs out of time "
            "for a success. It is the other way round where an episode ends at a goal."
        )
    if "horizon" in keys:
        draft.remarks.append(
            f"The environment has no time limit, so episodes last up to {_USUAL_HORIZON:,} steps."
        )


def _candidates(name: str, horizon: int) -> dict[str, Any]:
    """A physical kind is offered only where it is sure to have an effect."""
    candidates: dict[str, Any] = {
        "noise": {"kind": "observation_noise", "deviation": {"range": [0, 0.005]}},
        "lag": {"kind": "action_delay", "by": {"choices": [0, 1], "weights": [9, 1]}},
    }
    if name.startswith((*_LEGGED, "LunarLander")):
        latest = max(1, horizon // 10)
        candidates |= {
            "shove": {
                "kind": "kick",
                "velocity_x": {"range": [-0.3, 0.3]},
                "at": {"range": [0, latest]},
            },
            "load": {"kind": "mass", "scale": {"range": [0.9, 1.1]}},
        }
    if name.startswith(_LEGGED):
        candidates["floor"] = {"kind": "friction", "scale": {"range": [0.8, 1.2]}}
    return candidates
