"""Tells which physical quantity an observation term or a scene's sensor shows."""

import ast
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import mujoco

from policyfuzz_services.domain import sensors
from policyfuzz_services.robot.terms.spec import Term

if TYPE_CHECKING:
    from policyfuzz_services.robot.scene.model import RobotModel

Quantity = tuple[str, float]
"""The name of a group of the observation, and the change of a value for one physical unit."""

_ANGLE: Quantity = sensors.ORIENTATION, 1.0
_QUATERNION: Quantity = sensors.ORIENTATION, sensors.QUATERNION_PER_RADIAN
OF_TERMS: Mapping[str, Quantity] = {
    "angular_velocity": (sensors.ANGULAR_VELOCITY, 1.0),
    "linear_velocity": (sensors.LINEAR_VELOCITY, 1.0),
    **dict.fromkeys(("gravity", "euler_angles", "motion_anchor_orientation"), _ANGLE),
    "quaternion": _QUATERNION,
    **dict.fromkeys(("height", "motion_anchor_position"), (sensors.POSITION, 1.0)),
    **dict.fromkeys(("joint_positions", "joint_angles"), (sensors.JOINT_ANGLES, 1.0)),
    "joint_velocities": (sensors.JOINT_VELOCITIES, 1.0),
}
_OF_OWN_SENSORS = {
    "GYRO": OF_TERMS["angular_velocity"],
    "VELOCIMETER": OF_TERMS["linear_velocity"],
    "JOINTPOS": OF_TERMS["joint_angles"],
    "JOINTVEL": OF_TERMS["joint_velocities"],
}
_OF_BASE_FRAME_SENSORS = {
    "FRAMEANGVEL": OF_TERMS["angular_velocity"],
    "FRAMELINVEL": OF_TERMS["linear_velocity"],
    "FRAMEPOS": OF_TERMS["height"],
    "FRAMEQUAT": _QUATERNION,
    **dict.fromkeys(("FRAMEXAXIS", "FRAMEYAXIS", "FRAMEZAXIS"), _ANGLE),
}
# The terms, and the first words in expressions, that a robot's program knows without a sensor.
_UNMEASURED = {
    *("command", "last_action", "joint_targets", "phase", "step_count", "constant", "time", "pi"),
    *("motion_joint_angles", "motion_joint_velocities", "motion_phase", "motion_frame"),
    "motion_time",
}


def of_term(term: Term, robot: "RobotModel", named: Mapping[str, str]) -> Quantity | None:
    """Returns the quantity that a term shows, if any. `named` has the spec's quantities."""
    if term.term == "sensor":
        return of_sensor(term.parameters["name"], robot)
    if term.term == "expression":
        return _of_expression(_parse(term.parameters["expression"]), robot, named)
    return OF_TERMS.get(term.term)


def of_sensor(name: str, robot: "RobotModel") -> Quantity | None:
    """Returns the quantity of the robot that a sensor of the scene shows, if any."""
    model, sensor = robot.model, robot.model.sensor(name).id
    kind = mujoco.mjtSensor(model.sensor_type[sensor]).name.removeprefix("mjSENS_")
    body = _body_of(model, model.sensor_objtype[sensor], model.sensor_objid[sensor])
    if kind in _OF_OWN_SENSORS:
        return _OF_OWN_SENSORS[kind] if model.body_rootid[body] == robot.base.root else None
    reference = _body_of(model, model.sensor_reftype[sensor], model.sensor_refid[sensor])
    is_on_base = model.body_weldid[body] == model.body_weldid[robot.base.body]
    is_against_world = model.body_treeid[reference] < 0 <= model.body_treeid[body]
    return _OF_BASE_FRAME_SENSORS.get(kind) if is_on_base and is_against_world else None


def is_measured(term: Term, named: Mapping[str, str]) -> bool:
    """Returns whether a term needs a sensor. A function or a plug-in is taken to need one."""
    if term.term != "expression":
        return term.term not in _UNMEASURED
    return _needs_sensor(_parse(term.parameters["expression"]), named)


def _needs_sensor(node: ast.expr, named: Mapping[str, str]) -> bool:
    """Returns whether an expression reads anything that a robot has to measure."""
    words = set(_first_words(node, named))
    return any(not word.endswith("_command") for word in words - _UNMEASURED)


def _of_expression(
    node: ast.expr, robot: "RobotModel", named: Mapping[str, str]
) -> Quantity | None:
    """Returns the quantity of an expression that only picks, joins, shifts or scales one."""

    def scaled(part: ast.expr, factor: float) -> Quantity | None:
        """Returns the quantity of a part of the expression, which is multiplied by `factor`."""
        quantity = _of_expression(part, robot, named)
        return (quantity[0], factor * quantity[1]) if quantity else None

    match node:
        case ast.Name(name) if name in named:
            return _of_expression(_parse(named[name]), robot, named)
        case ast.Name(name):
            return OF_TERMS.get(name)
        case ast.Attribute(ast.Name("sensor"), name):
            return of_sensor(name, robot)
        case ast.Subscript(ast.Name("sensor"), ast.Constant(str(name))):
            return of_sensor(name, robot)
        case ast.Subscript(whole):
            return scaled(whole, 1)
        case ast.UnaryOp(ast.USub(), part):
            return scaled(part, -1)
        case ast.BinOp(part, ast.Add() | ast.Sub(), known) if not _needs_sensor(known, named):
            return scaled(part, 1)
        case ast.BinOp(known, ast.Add() | ast.Sub() as op, part) if not _needs_sensor(known, named):
            return scaled(part, -1 if isinstance(op, ast.Sub) else 1)
        case ast.BinOp(part, ast.Mult(), number) if factor := _number(number):
            return scaled(part, factor)
        case ast.BinOp(number, ast.Mult(), part) if factor := _number(number):
            return scaled(part, factor)
        case ast.BinOp(part, ast.Div(), number) if factor := _number(number):
            return scaled(part, 1 / factor)
        case ast.List(items) | ast.Tuple(items):
            shown = {_of_expression(item, robot, named) for item in items}
            return shown.pop() if len(shown) == 1 else None
    return None


def _number(node: ast.expr) -> float:
    """Returns the value of a number that is written out; 0 for any other expression."""
    match node:
        case ast.Constant(int(value) | float(value)):
            return float(value)
        case ast.UnaryOp(ast.USub(), part):
            return -_number(part)
    return 0.0


def _first_words(tree: ast.expr, named: Mapping[str, str]) -> Iterator[str]:
    """Yields the first word of each name that an expression reads, also through quantities."""
    trees, unused = [tree], dict(named)
    for each in trees:
        functions = [node.func for node in ast.walk(each) if isinstance(node, ast.Call)]
        for node in ast.walk(each):
            if isinstance(node, ast.Name) and node.id in unused:
                trees.append(_parse(unused.pop(node.id)))
            elif isinstance(node, ast.Name) and node.id not in named and node not in functions:
                yield node.id


def _parse(text: str) -> ast.expr:
    """Returns the syntax tree of an expression that has been checked."""
    return ast.parse(" ".join(text.split()), mode="eval").body


def _body_of(model: mujoco.MjModel, kind: int, index: int) -> int:
    """Returns the body that carries an object which a sensor names; the world for none."""
    name = mujoco.mjtObj(kind).name.removeprefix("mjOBJ_")
    if index < 0:
        return 0
    if name in ("BODY", "XBODY"):
        return int(index)
    field = {"SITE": "site", "GEOM": "geom", "JOINT": "jnt", "CAMERA": "cam"}.get(name)
    return int(getattr(model, f"{field}_bodyid")[index]) if field else 0
