"""Notices about what a scene's file leaves out, and how it was completed."""

from policyfuzz_services.domain.notices.notice import NoticeKind

SCENE_COMPLETED = NoticeKind(
    "scene-completed",
    "information",
    "Parts that a scene's file lacks were added",
    "Added to the scene: {parts}.",
)
MESHES_DROPPED = NoticeKind(
    "meshes-dropped",
    "information",
    "Meshes that take no part in the physics are missing or unreadable",
    "Pictures show simpler shapes for {count} of the meshes, which take no part in the physics. "
    "For example, {example}.",
)
ARMATURE_MISSING = NoticeKind(
    "armature-missing",
    "blocks-gate",
    "A scene has neither motors nor their inertia",
    "The scene has no motor and no armature for {joints}. Most training code adds an armature, "
    "and a geared joint moves quite differently without one.",
    "State robot.armature as in training, or 0 if training had none.",
)
TORQUE_LIMIT_MISSING = NoticeKind(
    "torque-limit-missing",
    "blocks-pass",
    "Motors that were added to a scene have no torque limit",
    "The scene has no motor and no torque limit for {joints}, so the robot is stronger than any "
    "real one.",
    "State robot.torque_limit.",
)
TIMESTEP_GUESSED = NoticeKind(
    "timestep-guessed",
    "blocks-gate",
    "Neither a scene nor its keys state the physics step that `decimation` counts",
    "The scene states no time step. With MuJoCo's default of {timestep:g} s, the policy acts "
    "{rate:.4g} times a second.",
    "State robot.timestep as in training.",
)
MASS_GUESSED = NoticeKind(
    "mass-guessed",
    "blocks-gate",
    "Moving links of a URDF have a shape but no mass",
    "The URDF gives no mass for {links}, so they weigh as much as water of their shape.",
    "Give those links an <inertial>.",
)
INERTIA_REPAIRED = NoticeKind(
    "inertia-repaired",
    "blocks-gate",
    "A URDF gives a link an inertia that no body can have",
    "No real body has the inertia that the URDF gives {links}. It was changed to a possible one.",
    "Correct the <inertia> of those links.",
)
URDF_CONSTRAINTS_UNREAD = NoticeKind(
    "urdf-constraints-unread",
    "blocks-gate",
    "A URDF's <mujoco> block couples joints, which MuJoCo does not read there",
    "MuJoCo reads no <{section}> in a URDF, so the joints that it couples move freely.",
    "Use the robot's MJCF, or <mimic> for a joint that follows another.",
)
OVERLAPS_EXCLUDED = NoticeKind(
    "overlaps-excluded",
    "caution",
    "Links of a URDF overlap at rest, and so do not collide with each other",
    "These links overlap while the joints are at 0, so they do not collide: {pairs}.",
)
DISTANT_LINKS_OVERLAP = NoticeKind(
    "distant-links-overlap",
    "blocks-gate",
    "Links of a URDF that are far apart in its tree overlap at rest, and so never collide",
    "These links overlap while the joints are at 0, so they pass through each other in every "
    "pose, although more than three joints lie between them: {pairs}.",
    "Use the robot's MJCF, or set robot.self_collision to false if its links cannot meet.",
)
INTEGRATOR_CHANGED = NoticeKind(
    "integrator-changed",
    "information",
    "The default integrator would be unstable with a robot's gains",
    "The integrator is implicitfast, since Euler would be unstable with the gains of {joint}.",
)
UNSTABLE_GAINS = NoticeKind(
    "unstable-gains",
    "caution",
    "A joint's gains are too high for the physics step",
    "With a physics step of {timestep:g} s, the gains of {joint} are numerically unstable while "
    "that limb is in the air, so it may shake for no fault of the policy.",
    "Compare robot.armature, robot.timestep and robot.integrator with training's.",
)

_MOST_NAMED = 4


def first_few(names: list[str]) -> str:
    """Returns the first few of the names as text, with the number of the others."""
    shown = ", ".join(names[:_MOST_NAMED])
    return f"{shown} and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else shown
