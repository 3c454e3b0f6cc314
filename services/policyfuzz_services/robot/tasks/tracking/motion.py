"""A recorded motion, and the one file in which it is stored."""

import json
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import LimitError, SetupError, describe
from policyfuzz_services.robot.tasks.tracking.spec import MotionSpec, QuaternionOrder

_FACTS = "policyfuzz motion"
_FACT_NAMES = (
    "fps",
    "joints",
    "bodies",
    "anchor",
    "poses_anchor",
    "is_in_scene_order",
    "quaternion_order",
)
_MIN_FRAMES, _MAX_FPS = 2, 10_000
_UNIT_TOLERANCE = 0.01


@dataclass(frozen=True, kw_only=True, eq=False)
class Motion:
    """A motion as its file has it. Arrays have a row for each frame, in the world's frame."""

    fps: float | None
    """The frames a second; None if a frame is one policy step."""
    joint_angles: Array
    base_positions: Array
    base_quaternions: Array
    joint_velocities: Array | None = None
    base_linear_velocities: Array | None = None
    base_angular_velocities: Array | None = None
    body_positions: Array | None = None
    body_quaternions: Array | None = None
    joints: list[str] = field(default_factory=list)
    """The names of the joints, if the file has them."""
    bodies: list[str] = field(default_factory=list)
    """The names of the bodies, if the file has them."""
    anchor: str | None = None
    poses_anchor: bool = False
    """Whether `base_positions` and `base_quaternions` are the anchor's, and the base's follow."""
    is_in_scene_order: bool = False
    """Whether joints without names are in the scene's order, and not in the policy's."""
    quaternion_order: QuaternionOrder = "wxyz"
    """The order in which the file was read. The arrays here always have w first."""

    def __post_init__(self) -> None:
        """Refuses arrays that do not fit each other, or that are no finite motion."""
        frames, joints = (*np.shape(self.joint_angles), 0, 0)[:2]
        bodies = len(self.bodies) or (*getattr(self.body_positions, "shape", ()), 0, 0)[1]
        if not _MIN_FRAMES <= frames <= limits.MOTION_FRAMES:
            raise LimitError(
                f"The motion has {frames:,} frames; it may have from {_MIN_FRAMES} to "
                f"{limits.MOTION_FRAMES:,}."
            )
        if not joints:
            raise SetupError("The motion has no joints.")
        if len(set(self.joints)) < len(self.joints):
            raise SetupError("The motion names a joint twice.")
        if self.fps is not None and not 0 < self.fps <= _MAX_FPS:
            raise SetupError(f"The motion has {self.fps:g} frames a second, which cannot be.")
        for name, values in self._arrays().items():
            width = 4 if name.endswith("quaternions") else 3
            shape: tuple[int, ...] = (
                (frames, bodies, width) if name.startswith("body") else (frames, width)
            )
            if name.startswith("joint"):
                shape = (frames, len(self.joints) or joints)
            subject = f"The motion's {name.replace('_', ' ')}"
            if values.shape != shape:
                raise SetupError(f"{subject} have the shape {values.shape}, and not {shape}.")
            if not np.isfinite(values).all():
                raise SetupError(f"{subject} hold NaN or an infinity.")
            if width == 4 and (abs(np.linalg.norm(values, axis=-1) - 1) > _UNIT_TOLERANCE).any():
                raise SetupError(f"{subject} are not of unit length, so the columns are wrong.")

    def reread(self, spec: MotionSpec) -> "Motion":
        """Returns the motion as its file reads with the spec's rate and order of quaternions."""
        motion = replace(self, fps=spec.fps or self.fps)
        if spec.quaternion is None or spec.quaternion == self.quaternion_order:
            return motion
        shift = 1 if spec.quaternion == "xyzw" else -1
        arrays: dict[str, Any] = {
            name: np.roll(values, shift, axis=-1)
            for name, values in self._arrays().items()
            if name.endswith("quaternions")
        }
        return replace(motion, quaternion_order=spec.quaternion, **arrays)

    def between(self, start: float, end: float) -> "Motion":
        """Returns the part between the frames nearest to two times. `end` may lie past the end."""
        if self.fps is None:
            raise SetupError("It does not say how fast it plays; give robot.motion.fps.")
        last = len(self.joint_angles) - 1
        first, final = (round(min(time * self.fps, last)) for time in (start, end))
        if final <= first:
            raise SetupError(
                f"It lasts {last / self.fps:.4g} s, and robot.motion.between leaves nothing."
            )
        arrays: dict[str, Any] = {name: a[first : final + 1] for name, a in self._arrays().items()}
        return replace(self, **arrays)

    def to_bytes(self) -> bytes:
        """Returns the motion as one file. The same motion gives the same bytes."""
        arrays = {name: np.ascontiguousarray(a, np.float64) for name, a in self._arrays().items()}
        facts = {name: getattr(self, name) for name in _FACT_NAMES}
        text = np.frombuffer(json.dumps(facts).encode(), np.uint8)
        return safetensors.numpy.save(arrays | {_FACTS: text})

    @classmethod
    def from_bytes(cls, data: bytes) -> "Motion":
        """Reads a motion that `to_bytes` has written."""
        try:
            arrays: dict[str, Any] = safetensors.numpy.load(data)
            return cls(**json.loads(arrays.pop(_FACTS).tobytes()), **arrays)
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise SetupError(f"The stored motion is damaged ({describe(error):.100}).") from error

    def _arrays(self) -> dict[str, Array]:
        """Returns those of the motion's arrays that it has, by name."""
        members = {member.name: getattr(self, member.name) for member in fields(self)}
        return {name: value for name, value in members.items() if isinstance(value, np.ndarray)}


def is_motion(data: bytes) -> bool:
    """Whether uploaded bytes are a stored motion, and not a policy."""
    header = data[8 : 8 + min(int.from_bytes(data[:8], "little"), limits.MESSAGE_BYTES)]
    return f'"{_FACTS}"'.encode() in header
