"""What a sign-off finds out about a robot's joints."""

from typing import Literal

from pydantic import Field

from policyfuzz_services.domain.model import Model
from policyfuzz_services.domain.summary import FORMAT
from policyfuzz_services.jobs.measurement import Share, Value
from policyfuzz_services.metrics.store import job_results
from policyfuzz_services.metrics.store.job_results import ResultSeries

Basis = Literal["continuous_torque", "torque_limit", "none"]
"""What a joint's RMS torque is divided by, to rank it."""
Situation = Literal["undisturbed", "standing", "disturbed"]


class JointFigures(Model):
    """One joint's torques in N m, and its shaking. A figure is None if nothing has shown it."""

    name: str
    continuous_torque: float | None
    torque_limit: float | None
    rms_torques: dict[Situation, float]
    """The RMS torque over all the episodes of each situation; `disturbed` is the random cases."""
    worst_torque: float | None
    """The highest sustained torque in any one of the stored tests that were run again."""
    worst_test: int | None
    shaking_share: float
    """The highest share of the shaking limit that the joint has kept up."""
    peak_shaking_share: float
    """The highest share at any moment before a fall, jolts included."""

    def reference(self, basis: Basis) -> float | None:
        """Returns the torque by which the joint's own are divided; None if it lacks one."""
        return 1.0 if basis == "none" else getattr(self, basis)


class Hottest(Model):
    """The joint with the highest RMS torque for its rating, and in which situation."""

    joint: str
    situation: Situation
    rms_torque: float
    share: float | None
    """The share of the rating, or else of the peak limit; None if the joint has neither."""


class Size(Model):
    """One coordinate of a disturbance, on either side of the onset of shaking."""

    coordinate: str
    meaning: str
    unit: str
    shakes_at: Value
    quiet_at: Value
    """The next smaller size that was tried."""


class Shaking(Model):
    """The episode in which a joint begins to shake."""

    joint: str
    hertz: float
    may_be_alias: bool
    """Whether the frequency comes from one sample a policy step, as on a script."""
    seconds: float
    """The time in the episode at which the joint passes the limit."""
    situation: Situation
    causes: list[str] = Field(default_factory=list)
    """The disturbances that bring it about."""
    sizes: list[Size] = Field(default_factory=list)
    keeps_others: bool = False
    """Whether the other disturbances are as in `test`, and not at their nominal sizes."""
    test: int | None
    """A stored test in which the joint shakes, or else the one that was traced to its onset."""
    shares: list[float]
    """The joint's share of the shaking limit after each step."""
    other_shares: list[float]
    """The highest share among the other joints after each step."""


class Joints(Model):
    """The load on each joint of a robot, and the first to shake. No temperature is computed."""

    format: int = FORMAT
    episodes: int
    step_seconds: float
    joints: list[JointFigures]
    ranked_by: Basis
    hottest: Hottest | None
    """None if the robot falls at once in every episode."""
    shaking_cases: Share
    """The random cases in which some joint shakes."""
    shakes_first: Shaking | None
    nearest_to_shaking: str | None
    """If no joint shakes, the one that comes nearest."""

    def figures(self, name: str) -> JointFigures:
        """Returns the figures of the joint that has this name."""
        return next(joint for joint in self.joints if joint.name == name)


JOINTS = ResultSeries(job_results.RESULTS, "joints", Joints, "signoff")


def joint_signal(joint: str, value: str) -> str:
    """Returns how a formula names one value of a joint."""
    if joint.isidentifier():
        return f"joint.{joint}.{value}"
    quote = "'" if '"' in joint else '"'
    return f"joint[{quote}{joint}{quote}].{value}"
