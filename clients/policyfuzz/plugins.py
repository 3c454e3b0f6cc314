"""The base classes for strategies, environments, disturbances and robots' terms of your own."""

from policyfuzz_services.domain.environment import Environment, EnvironmentInfo, Episodes, Step
from policyfuzz_services.domain.errors import EpisodeError, SetupError
from policyfuzz_services.domain.input_space import Coordinate, InputSpace
from policyfuzz_services.domain.model import Model as Settings
from policyfuzz_services.domain.physics import Physics
from policyfuzz_services.domain.records import (
    Cases,
    Needs,
    Outcome,
    Phase,
    Prefixes,
    Proposals,
    Results,
    Trajectories,
)
from policyfuzz_services.domain.spaces import OBSERVATION, Spaces, TensorSpec
from policyfuzz_services.domain.spec import EnvironmentSpec
from policyfuzz_services.fuzzer.entries import Entries
from policyfuzz_services.fuzzer.strategy import Strategy
from policyfuzz_services.robot.state import RobotState
from policyfuzz_services.robot.terms.registry import action_term, observation_term
from policyfuzz_services.rollout.disturbances.base import Disturbance, Parameter
from policyfuzz_services.rollout.disturbances.elementwise import (
    ActionDisturbance,
    ObservationDisturbance,
)
from policyfuzz_services.rollout.disturbances.physical import PhysicalDisturbance
from policyfuzz_services.simulation.environments.benchmark import with_ranges

__all__ = [
    "OBSERVATION",
    "ActionDisturbance",
    "Cases",
    "Coordinate",
    "Disturbance",
    "Entries",
    "Environment",
    "EnvironmentInfo",
    "EnvironmentSpec",
    "EpisodeError",
    "Episodes",
    "InputSpace",
    "Needs",
    "ObservationDisturbance",
    "Outcome",
    "Parameter",
    "Phase",
    "PhysicalDisturbance",
    "Physics",
    "Prefixes",
    "Proposals",
    "Results",
    "RobotState",
    "Settings",
    "SetupError",
    "Spaces",
    "Step",
    "Strategy",
    "TensorSpec",
    "Trajectories",
    "action_term",
    "observation_term",
    "with_ranges",
]
