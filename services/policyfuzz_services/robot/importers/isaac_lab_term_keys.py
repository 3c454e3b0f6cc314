"""The keys of Isaac Lab's observation terms, and of the groups that hold them."""

from typing import Any, Literal

from policyfuzz_services.domain.model import Positive, Real, Whole
from policyfuzz_services.robot.importers import deployment_file
from policyfuzz_services.robot.importers.deployment_file import DeploymentSection
from policyfuzz_services.robot.importers.isaac_lab_joints import JointSelection
from policyfuzz_services.robot.values import Numbers


class AssetKeys(JointSelection):
    """A term's `asset_cfg`, which selects joints of the robot."""

    name: Literal["robot"] = "robot"

    @classmethod
    def is_irrelevant(cls, key: Any, value: Any) -> bool:
        """Whether a key is an unset selection, as exporters write for bodies, sites and so on."""
        return str(key).endswith(("_names", "_ids")) and deployment_file.selects_everything(value)


class SensorKeys(AssetKeys):
    """A term's `sensor_cfg`."""

    name: str = "height_scanner"  # type: ignore[assignment]


class TermParameters(DeploymentSection):
    """The `params` of an observation term."""

    # mjlab's randomisation of the encoders in training.
    IRRELEVANT = ("biased",)

    asset_cfg: AssetKeys | None = None
    wheel_asset_cfg: AssetKeys | None = None
    sensor_cfg: SensorKeys | None = None
    offset: Real | None = None
    sensor_name: str | None = None
    command_name: str | None = None
    action_name: str | None = None
    period: Positive | None = None


class TermKeys(DeploymentSection):
    """One observation term of the deployment file."""

    # Noise and delays are added only in training.
    IRRELEVANT = ("noise", "delay_min_lag", "delay_max_lag", "delay_hold_prob")

    func: deployment_file.PythonName | None = None
    params: TermParameters | None = None
    clip: deployment_file.Bounds | None = None
    scale: Numbers | None = None
    size: Whole | None = None
    history_length: Whole | None = None
    flatten_history_dim: Literal[True] = True
    modifiers: None = None

    @property
    def frames(self) -> int:
        """The number of steps of this term that the policy sees."""
        return self.history_length or 1

    @property
    def stated_size(self) -> int | None:
        """The number of values in one step of this term, if the file shows it."""
        return self.size or (len(self.scale) if self.scale and len(self.scale) > 1 else None)

    @property
    def clips(self) -> bool:
        """Whether the term has a clip with a finite bound."""
        return self.clip is not None and not deployment_file.is_unbounded(self.clip)


class GroupFlags(DeploymentSection):
    """The flags of Unitree's controller that stand among the terms of an observation group."""

    scale_first: bool = False
    use_gym_history: bool = False
