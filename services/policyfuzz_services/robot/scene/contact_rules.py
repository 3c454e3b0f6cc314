"""Changes which geoms of a scene collide, and how, as its keys say."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.robot.scene.spec import ContactRule
from policyfuzz_services.robot.values import EVERY_NAME, match_names

_MASK_BITS = 31
SLIDING_CONDIM = 3
_MIN_OVERLAP = 1e-4


def colliding_geoms(spec: Any, geoms: Sequence[Any]) -> list[Any]:
    """Returns those of the geoms that can collide, by their masks or in an explicit pair."""
    paired = {name for pair in spec.pairs for name in (pair.geomname1, pair.geomname2)}
    return [geom for geom in geoms if geom.contype or geom.conaffinity or geom.name in paired]


def apply_contact_rules(spec: Any, rules: Sequence[ContactRule]) -> None:
    """Applies the rules in order, to the geoms and to the explicit pairs that they are in."""
    # A rule selects by what the file has, so that it can undo an earlier `collides: false`.
    selections = [_select_geoms(spec, rule) for rule in rules]
    masks = {geom: (geom.contype, geom.conaffinity) for geoms in selections for geom in geoms}
    paired = {name for pair in spec.pairs for name in (pair.geomname1, pair.geomname2)}
    removed: set[str] = set()
    for rule, geoms in zip(rules, selections, strict=True):
        names = {geom.name for geom in geoms}
        if rule.collides is not None:
            removed = removed - names if rule.collides else removed | names
            for geom in geoms:
                mask = masks[geom] if any(masks[geom]) or geom.name in paired else (1, 1)
                geom.contype, geom.conaffinity = mask if rule.collides else (0, 0)
        priority = rule.priority
        if priority is None and rule.friction:
            priority = max(geom.priority for geom in spec.geoms) + 1
        for geom in geoms:
            geom.priority = geom.priority if priority is None else priority
            _set_contact(geom, rule, rule.friction)
        # A pair has two sliding and two rolling coefficients.
        of_pairs = np.repeat(rule.friction, [2, 1, 2][: len(rule.friction)]).tolist()
        for pair in spec.pairs:
            if names & {pair.geomname1, pair.geomname2}:
                _set_contact(pair, rule, of_pairs)
    for pair in spec.pairs:
        if removed & {pair.geomname1, pair.geomname2}:
            spec.delete(pair)


def set_self_collision(spec: Any, root: Any, collides: bool) -> None:
    """Lets all or none of the geoms under `root` collide with each other. Other contacts stay."""
    own, bits = colliding_geoms(spec, root.find_all("geom")), _unused_bits(spec)
    if collides:
        bit = next(bits)
        for geom in own:
            geom.contype, geom.conaffinity = geom.contype | bit, geom.conaffinity | bit
        return
    # Each pair of masks becomes one new bit, which only geoms outside the robot answer to.
    masks = sorted({(geom.contype, geom.conaffinity) for geom in own} - {(0, 0)})
    bit_of, names = {mask: next(bits) for mask in masks}, {geom.name for geom in own}
    for other in set(spec.geoms) - set(own):
        other.conaffinity |= sum(
            bit
            for (contype, conaffinity), bit in bit_of.items()
            if contype & other.conaffinity or conaffinity & other.contype
        )
    for geom in own:
        geom.contype, geom.conaffinity = bit_of.get((geom.contype, geom.conaffinity), 0), 0
    for pair in spec.pairs:
        if {pair.geomname1, pair.geomname2} <= names:
            spec.delete(pair)


def exclude_overlaps(spec: Any, compiled: Any) -> dict[str, int]:
    """Excludes contacts between links that overlap in the file's pose.

    A URDF cannot exclude contacts itself, and a mesh collides as its convex hull, so neighbouring
    links often overlap. Their contact would jam the joints between them. Returns the name of each
    such pair, with the number of joints between its links.
    """
    model = copy.copy(compiled)
    data, limited = mujoco.MjData(model), np.flatnonzero(model.jnt_limited)
    angles = model.jnt_qposadr[limited]
    data.qpos[angles] = data.qpos[angles].clip(*model.jnt_range[limited].T)
    mujoco.mj_kinematics(model, data)
    mujoco.mj_collision(model, data)
    touching = model.geom_bodyid[data.contact.geom[data.contact.dist < -_MIN_OVERLAP]]
    overlaps = {
        (one, other)
        for one, other in np.sort(touching).tolist()
        if one and model.body_rootid[one] == model.body_rootid[other]
    }
    # MuJoCo skips the contacts of a link with its parent, except with one fixed to the world.
    bodies, links = np.unique(model.geom_bodyid[model.geom_contype > 0]), model.body_weldid
    fixed = bodies[(bodies > 0) & (links[bodies] == 0)].tolist()
    first = bodies[(links[bodies] > 0) & (links[model.body_parentid[links[bodies]]] == 0)].tolist()
    neighbours = {
        (min(one, other), max(one, other))
        for one in fixed
        for other in first
        if model.body_rootid[one] == model.body_rootid[other]
    }
    for one, other in sorted(overlaps | neighbours):
        spec.add_exclude(bodyname1=model.body(one).name, bodyname2=model.body(other).name)
    return {
        f"{model.body(one).name} with {model.body(other).name}": _joints_between(model, one, other)
        for one, other in sorted(overlaps - neighbours)
    }


def _joints_between(model: Any, one: int, other: int) -> int:
    """Returns the number of joints on the way from one body to another."""
    count = 0
    while one != other:
        # A body has a higher id than its parent.
        one, other = max(one, other), min(one, other)
        count, one = count + model.body_jntnum[one], model.body_parentid[one]
    return int(count)


def _select_geoms(spec: Any, rule: ContactRule) -> list[Any]:
    """Returns the geoms of a rule: for each pattern those that collide, or else all."""
    geoms, bodies, selected = spec.geoms, spec.bodies, []
    for noun, patterns, parts in (("geom", rule.geoms, geoms), ("body", rule.bodies, bodies)):
        for pattern in patterns:
            indices = match_names([pattern], [p.name for p in parts], "robot.contacts", noun)
            matches = [parts[index] for index in indices]
            if noun == "body":
                matches = [geom for body in matches for geom in body.geoms]
            if pattern == EVERY_NAME:
                # Whoever writes `.*` means the robot, and not the floor beneath it.
                matches = [geom for geom in matches if geom.parent is not spec.worldbody]
            colliding = colliding_geoms(spec, matches)
            if not colliding and not (matches and rule.collides is not None):
                raise SetupError(
                    f"In robot.contacts, the {noun} {pattern!r:.60} has nothing that collides, so "
                    "the entry would do nothing."
                )
            selected += colliding or matches
    return selected


def _set_contact(element: Any, rule: ContactRule, friction: Sequence[float]) -> None:
    """Gives a geom or a pair the numbers of a rule, and keeps those that the rule leaves out."""
    element.friction[: len(friction)] = friction
    element.solref[: len(rule.solref)] = rule.solref
    element.solimp[: len(rule.solimp)] = rule.solimp
    if rule.condim or friction:
        element.condim = rule.condim or max(element.condim, SLIDING_CONDIM)


def _unused_bits(spec: Any) -> Iterator[int]:
    """Yields the bits that no geom's contact masks use, and raises when there are no more."""
    used = np.bitwise_or.reduce([geom.contype | geom.conaffinity for geom in spec.geoms] + [0])
    yield from (1 << bit for bit in range(_MASK_BITS) if not used >> bit & 1)
    raise SetupError("The scene uses too many bits of contype to take robot.self_collision.")
