"""Drafts a commented template for a scene and a policy that says nothing about itself."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.init import layouts
from policyfuzz_services.init.draft import Draft, Hint, compact_term
from policyfuzz_services.init.layouts import Layout
from policyfuzz_services.init.policy_sizes import PolicySizes
from policyfuzz_services.init.scene_survey import SceneSurvey
from policyfuzz_services.robot.importers.deployment_file import command_keys, timing_keys
from policyfuzz_services.robot.spec import ROBOT, TaskName

_STEP_SECONDS, _ACTION_SCALE, _WHEEL_SCALE, _WHEEL_DAMPING = 0.02, 0.25, 5, 0.5
_PLAYGROUND_SCALE = 0.5
# Rules of thumb, which give a robot of 15 kg a kp of 30 and a kd of 0.75.
_STIFFNESS_PER_KG, _DAMPING_PER_STIFFNESS = 2, 0.025
_MAX_ALTERNATIVES = 4
_STANDING_KEYFRAME = re.compile("home|stand|default|bent", re.IGNORECASE)


def template_draft(policy: Path, sizes: PolicySizes, scene: SceneSurvey, has_motion: bool) -> Draft:
    """Drafts the keys of a robot from its scene, its policy's sizes, and the field's habits."""
    draft = Draft({"name": ROBOT}, policy)
    count = sizes.actions or len(scene.joints)
    if count > len(scene.joints):
        raise SetupError(
            f"{policy.name} has {count} actions, but the scene has {len(scene.joints)} joints with "
            "motors. If it is an encoder, name the actor instead, and list this under `encoders`."
        )
    task: TaskName = "locomotion" if scene.can_fall else "manipulation"
    task = "tracking" if has_motion else task
    takes = " and ".join(" x ".join(map(str, shape)) for shape in sizes.inputs.values())
    draft.remarks.append(
        f"This is a template: {policy.name} does not say how it is connected. It takes "
        f"{takes or 'an unknown number of'} values, and gives {sizes.actions or 'its'} actions. "
        "Copy the keys from its sim2sim script or its training settings."
    )
    robot: dict[str, Any] = {"task": task, **timing_keys(_STEP_SECONDS, scene.timestep)}
    draft.guesses["task"] = f"The task is taken to be {task}. The comments show the others."
    draft.guesses["decimation"] = (
        f"The policy is taken to act {1 / _STEP_SECONDS:g} times a second."
    )
    robot |= _joint_keys(count, scene, draft) | guess_pose(scene, draft) | guess_gains(scene, draft)
    robot |= _action_keys(robot["joints"], scene, draft)
    if task == "locomotion":
        robot["command"] = command_keys(None, draft)
    if task == "manipulation" and scene.objects:
        robot["object"] = scene.objects[0]
    if task == "tracking":
        robot["motion"] = {"anchor": scene.base}
        draft.guesses["anchor"] = "The policy is taken to follow the base. Many follow the torso."
    draft.env["robot"] = robot | guess_observation(task, count, sizes, scene, draft)
    draft.hints["robot"] = _task_hints(task, scene)
    return draft


def guess_pose(scene: SceneSurvey, draft: Draft) -> dict[str, Any]:
    """Returns the keys of a default pose: a keyframe's, or else zeros."""
    if not scene.keyframes:
        draft.guesses["default_pose"] = (
            "The scene has no keyframe, so all joints rest at 0. Few robots stand so; give the "
            "angles of training, as a list or by patterns such as {.*_knee_joint: 0.6}."
        )
        return {"default_pose": 0}
    keyframe = next(filter(_STANDING_KEYFRAME.search, scene.keyframes), scene.keyframes[0])
    draft.guesses["default_pose"] = f"The default pose is taken from the keyframe {keyframe}."
    if others := [name for name in scene.keyframes if name != keyframe]:
        draft.hints["start"] = [Hint(f"The scene's other keyframes: {', '.join(others):.600}.")]
    return {"start": {"keyframe": keyframe}}


def guess_gains(scene: SceneSurvey, draft: Draft) -> dict[str, Any]:
    """Returns gains by a rule of thumb, or no keys if the scene has servos of its own."""
    if scene.servo_gains.keys() >= set(scene.joints):
        gains = dict.fromkeys(f"{kp:g} and {kd:g}" for kp, kd in scene.servo_gains.values())
        draft.guesses["kp"] = (
            f"The scene's servos keep their gains, a kp and kd of {'; '.join(gains):.200}. "
            "Training may have set others; give those as robot.kp and robot.kd."
        )
        return {}
    kp = float(f"{_STIFFNESS_PER_KG * scene.mass:.1g}")
    kd = round(_DAMPING_PER_STIFFNESS * kp, 6)
    draft.guesses["kp"] = f"kp and kd are only a rule of thumb for a robot of {scene.mass:.3g} kg."
    if not scene.wheels:
        return {"kp": kp, "kd": kd}
    return {
        "kp": {".*": kp} | dict.fromkeys(scene.wheels, 0),
        "kd": {".*": kd} | dict.fromkeys(scene.wheels, _WHEEL_DAMPING),
    }


def _joint_keys(count: int, scene: SceneSurvey, draft: Draft) -> dict[str, Any]:
    """Returns the joints of a policy with so many actions, and what holds any others."""
    joints = sorted(scene.joints[:count], key=scene.wheels.__contains__)
    order = "the order of the scene's motors" + (", with the wheels last" if scene.wheels else "")
    draft.guesses["joints"] = f"The policy's joints are taken to be in {order}."
    by_depth = [joint for joint in scene.breadth_order if joint in joints]
    if by_depth != joints:
        draft.hints["joints"] = [
            Hint("Isaac Lab orders them by their depth:", {"joints": by_depth})
        ]
    if count == len(scene.joints):
        return {"joints": joints}
    draft.guesses["joints"] += (
        f" It drives {count} of {len(scene.joints)}. The first are taken, and the others held."
    )
    return {"joints": joints, "other_joints": {"kp": 100, "kd": 2}}


def _action_keys(joints: list[str], scene: SceneSurvey, draft: Draft) -> dict[str, Any]:
    """Returns the action's terms: angles about the default pose, and speeds for any wheels."""
    scale = _PLAYGROUND_SCALE if layouts.is_playground(scene) else _ACTION_SCALE
    actions: list[dict[str, Any]] = [{"term": "position", "scale": scale}]
    draft.guesses["actions"] = (
        f"A joint's target is taken to be its default angle plus {scale} times the action."
    )
    if wheels := [joint for joint in joints if joint in scene.wheels]:
        speeds = {"term": "speed", "joints": wheels, "scale": _WHEEL_SCALE}
        actions = [*actions, speeds] if wheels != joints else [speeds]
        draft.guesses["actions"] += f" A wheel's is {_WHEEL_SCALE} rad/s times the action."
    draft.hints["actions"] = [
        Hint(
            "The term `incremental` adds the action to the last target, as hands often do, "
            "`relative` adds it to the joint's angle, and `torque` applies it as a torque. "
            "`smoothing: 0.2` filters a term's targets."
        )
    ]
    return {"actions": actions}


def guess_observation(
    task: TaskName, joints: int, sizes: PolicySizes, scene: SceneSurvey, draft: Draft
) -> dict[str, Any]:
    """Returns the likeliest layout of each input, and adds the others to the draft as hints."""
    groups, origins, hints = {}, [], list[Hint]()
    for name, shape in (sizes.inputs or {"": (0,)}).items():
        size = math.prod(shape)
        fitting = layouts.fitting_layouts(task, joints, size, scene)
        layout = (
            fitting[0] if fitting else _padded(layouts.usual_layouts(task, joints, scene), size)
        )
        # An input with an axis for time takes whole frames.
        groups[name] = _layout_keys(replace(layout, stacks_terms=False) if shape[1:] else layout)
        origins.append(layout.origin if fitting else "no usual layout, so with zeros for the rest")
        if len(sizes.inputs) == 1:
            for other in fitting[1 : 1 + _MAX_ALTERNATIVES]:
                hints.append(
                    Hint(f"This has {size} values too ({other.origin}):", _layout_keys(other))
                )
            if task == "locomotion" and layouts.fitting_layouts("tracking", joints, size, scene):
                hints.append(
                    Hint("A tracking policy has this size too; for one, run init with --motion.")
                )
    draft.guesses["observation"] = (
        f"The terms and their scales are guessed from the policy's size ({'; '.join(origins)})."
    )
    if scene.sensors:
        sensors = ", ".join(f"{name} ({size})" for name, size in scene.sensors.items())
        hints.append(
            Hint(f"{{term: sensor, name: NAME}} reads one of the scene's: {sensors:.900}.")
        )
    draft.hints["observation"] = draft.hints["observation_groups"] = hints
    if len(groups) == 1:
        return groups.popitem()[1]
    for group in groups.values():
        group["terms"] = group.pop("observation")
    return {"observation_groups": groups}


def _padded(usual: list[Layout], size: int) -> Layout:
    """Returns the plainest layout, cut or filled up with zeros to a size, unless that is 0."""
    layout = usual[0]
    while size and layout.size > size:
        layout = replace(layout, terms=layout.terms[:-1])
    if (left := size - layout.size) > 0:
        layout = replace(layout, terms=[*layout.terms, (layouts.placeholder(left), left)])
    return layout


def _layout_keys(layout: Layout) -> dict[str, Any]:
    """Returns the robot's keys for a layout, with its history."""
    own = {"history": layout.history} if layout.stacks_terms else {}
    keys = {"observation": [compact_term(term | own) for term, _ in layout.terms]}
    return (
        keys if layout.stacks_terms or layout.history == 1 else keys | {"history": layout.history}
    )


def _task_hints(task: TaskName, scene: SceneSurvey) -> list[Hint]:
    """Returns the keys of the other tasks that suit the scene, and those that judge this one."""
    if task == "manipulation":
        held, goal = [*scene.objects, "NAME"][0], [*scene.mocap_bodies, "GOAL"][0]
        angle = f"angle(body.{held}.quaternion, body.{goal}.quaternion) < 0.4"
        turns = {"bodies": {goal: {"yaw": {"range": [-3.14, 3.14]}}}}
        return [
            Hint("Say what success is; without that, no gate passes:", {"success": angle}),
            Hint("Under `start`, this lets a goal or an object vary:", turns),
        ]
    hints = {
        "locomotion": Hint(
            "To walk at a commanded speed:",
            {"task": "locomotion", "command": {"forward": {"range": [0, 1]}}},
        ),
        "tracking": Hint(
            "To follow a motion, with the terms motion_joint_angles, motion_joint_velocities and "
            "motion_anchor_orientation; or with `duration: 4s` only a clock, with motion_phase:",
            {
                "task": "tracking",
                "motion": {"file": "dance.npz", "start_frame": {"range": [0, 99]}},
            },
        ),
        "get_up": Hint(
            "To get up from the ground:",
            {"task": "get_up", "start": {"bodies": {scene.base: {"pitch": -1.57}}}},
        ),
        "manipulation": Hint(
            "To hold or move an object:",
            {"task": "manipulation", "object": "BODY", "success": "body.BODY.position[2] > 0.5"},
        ),
    }
    return [hint for name, hint in hints.items() if name != task]
