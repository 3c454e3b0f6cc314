"""The keys that name a reference motion, and say how it is followed."""

from typing import Any, Literal

from pydantic import model_validator
from typing_extensions import Self

from policyfuzz_services.domain.model import Instant, Model, Positive, Seconds, omitted_unless_set
from policyfuzz_services.robot.scene.spec import HASH_PATTERN
from policyfuzz_services.robot.values import Amount, Names

START_FRAME = "motion.start_frame"
"""The name of the coordinate that holds the start frame."""
QuaternionOrder = Literal["wxyz", "xyzw"]


class MotionSpec(Model):
    """A reference motion, or only the clock of one."""

    file: str | None = omitted_unless_set(None)
    """An `.npz`, a CSV, or an ONNX file that holds the motion; by default the agent's own."""
    # The SHA-256 of the packed motion. Services read this, and never the path.
    stored: str | None = omitted_unless_set(None, pattern=HASH_PATTERN)
    duration: Seconds | None = omitted_unless_set(None)
    """The length of a motion that is only a phase clock, and has no file."""
    fps: Positive | None = omitted_unless_set(None)
    """The file's frames a second, if it does not say. Those of an ONNX file are policy steps."""
    quaternion: QuaternionOrder | None = omitted_unless_set(None)
    """The order in the file's quaternions; by default `xyzw` in a CSV and in GMR's `root_rot`, and
    else `wxyz`.
    """
    joints: Names = omitted_unless_set([])
    """The joints of the file's columns, in place of any names in the file. Unnamed columns are by
    default in the policy's order in a file of BeyondMimic or mjlab, and else in the scene's.
    """
    anchor: str | None = omitted_unless_set(None)
    """The body whose pose is compared with the motion's; by default the file's, or the base."""
    limbs: Names = omitted_unless_set([])
    """The bodies whose heights are compared; by default the last link of each limb."""
    between: list[Instant] = omitted_unless_set([], min_length=2, max_length=2)
    """The times in the file `[from, until]` of the part to follow; by default all of it."""
    start_frame: Amount = omitted_unless_set(0.0)
    """The frame in which an episode starts, counted in policy steps: fixed, or varying."""

    @model_validator(mode="before")
    @classmethod
    def _expand_bare_file(cls, value: Any) -> Any:
        """Reads bare text as the file."""
        return {"file": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_clock(self) -> Self:
        """Refuses a phase clock with keys that only a recorded motion can have."""
        if self.duration and self.model_dump().keys() != {"duration"}:
            raise ValueError("has a duration, so it is only a clock, and takes no other key")
        return self
