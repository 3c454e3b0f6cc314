"""Finds which geoms of a MuJoCo model can touch, and reads and changes the friction of contacts.

A contact takes the friction of the geom with the higher priority, or else by default the larger
one. So a change to one side alone is often masked by the other.
"""

import functools
from collections.abc import Callable
from typing import Any

import mujoco
import numpy as np

from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.errors import SetupError

UP = np.array([0.0, 0.0, 1.0])
FieldChange = tuple[str, Any, Callable[[Any], Any]]
"""The name of a field of the model, an index into it, and a function from old values to new."""
FieldReader = Callable[[str], Array]
"""A function that returns a field of one episode's model by its name."""

_MIXING_RULES = (np.maximum, lambda one, other: np.sqrt(one * other), np.minimum)
_MIXED_FIELDS = ("geom_priority", "geom_condim", "geom_friction", "geom_solref", "geom_solimp")
_SOLE_HEIGHT = 0.005
"""Geoms that end within so many metres of the lowest are feet."""
_REACH = 10.0


def can_collide(model: Any) -> Array:
    """Returns a mask of the geoms that can collide with anything."""
    paired = np.isin(np.arange(model.ngeom), [model.pair_geom1, model.pair_geom2])
    return np.asarray(paired | ((model.geom_contype | model.geom_conaffinity) > 0))


def is_ground(model: Any) -> Array:
    """Returns a mask of the geoms that collide and that no joint moves."""
    return np.asarray(can_collide(model) & (model.body_treeid[model.geom_bodyid] < 0))


def is_plane(model: Any) -> Array:
    """Returns a mask of the geoms that are planes."""
    return np.asarray(model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE.value)


def all_pairs(model: Any) -> Array:
    """Returns the implicit pairs and then the explicit ones, with any ground as the second geom."""
    explicit = np.array([model.pair_geom1, model.pair_geom2])
    explicit = np.where(is_ground(model)[explicit[0]], explicit[::-1], explicit)
    return np.concatenate([_implicit_pairs(model), explicit], axis=1)


def geom_bottoms(model: Any, data: Any, geoms: Array, up: Array = UP) -> Array:
    """Returns the coordinate along `up` of the lowest point of each geom."""
    bottoms = []
    for geom in geoms:
        size, kind = model.geom_size[geom], model.geom_type[geom]
        along = up @ data.geom_xmat[geom].reshape(3, 3)
        if kind == mujoco.mjtGeom.mjGEOM_MESH.value:
            mesh = model.mesh(model.geom_dataid[geom])
            reach = -(model.mesh_vert[mesh.vertadr[0] :][: mesh.vertnum[0]] @ along).min()
        elif kind == mujoco.mjtGeom.mjGEOM_BOX.value:
            reach = np.abs(along) @ size
        elif kind == mujoco.mjtGeom.mjGEOM_ELLIPSOID.value:
            reach = np.linalg.norm(along * size)
        elif kind == mujoco.mjtGeom.mjGEOM_CYLINDER.value:
            reach = size[0] * np.hypot(*along[:2]) + size[1] * abs(along[2])
        elif kind == mujoco.mjtGeom.mjGEOM_CAPSULE.value:
            reach = size[0] + size[1] * abs(along[2])
        else:
            reach = size[0]
        bottoms.append(data.geom_xpos[geom] @ up - reach)
    return np.array(bottoms)


class ContactFriction:
    """Reads and changes the sliding friction of the contacts that a model can make.

    Those that matter most are a held object's, or else those of the feet on the ground.
    """

    def __init__(
        self, layout: Any, standing: Any, floor: int | None = None, held: int | None = None
    ) -> None:
        """Lists the model's possible contacts, and finds those that matter most.

        `standing` is data with the start pose, and `floor` the geom beneath it, if known. `held` is
        the body that the robot manipulates, if any.
        """
        self._layout, self._ground = layout, is_ground(layout)
        self._pairs = moving, other = all_pairs(layout)
        self._implicit = self._pairs[:, : len(moving) - layout.npair]
        geoms, places = np.unique(moving, return_inverse=True)
        heights = geom_bottoms(layout, standing, geoms)[places]
        on_ground = self._ground[other]
        on_floor = is_plane(layout)[other] if floor is None else other == floor
        if on_ground.any():
            heights -= heights.min(initial=np.inf, where=on_ground)
        self._is_main_pair = on_ground & (heights < _SOLE_HEIGHT)
        self._is_robot = floor is not None or held is not None
        # The pairs in the order in which a standing robot is likely to make them.
        self._order = np.lexsort((heights, ~on_floor, ~on_ground))
        if held is not None:
            is_held = layout.body_weldid[layout.geom_bodyid] == layout.body_weldid[held]
            self._is_main_pair = is_held[self._pairs].any(axis=0)
            gaps = np.full(len(moving), np.inf)
            for pair in np.flatnonzero(self._is_main_pair):
                gaps[pair] = mujoco.mj_geomDistance(
                    layout, standing, moving[pair], other[pair], _REACH, None
                )
            # The object's contacts with what moves, nearest first, and then those with the rest.
            self._order = np.lexsort((gaps, on_ground, ~self._is_main_pair))

    def nominal(self, read: FieldReader, geoms: Array | None) -> float:
        """Returns the friction of the likeliest main contact, or the likeliest one of `geoms`."""
        moving, other = self._implicit
        priorities, dimensions = read("geom_priority"), read("geom_condim")
        implicit = _mix_by_priority(np.maximum, dimensions, priorities, moving, other)
        has_friction = np.concatenate([implicit, read("pair_dim")]) > 1
        if geoms is not None:
            has_friction &= np.isin(self._pairs, geoms).any(axis=0)
        elif self._is_robot:
            has_friction &= self._is_main_pair
        if not has_friction.any():
            raise SetupError(
                "It would do nothing: it acts on no contact with friction, which needs a condim of "
                "3 or more."
            )
        if overrides_friction(self._layout):
            return float(read("opt.o_friction")[0])
        frictions = self._pair_frictions(read("geom_friction")[:, 0], priorities)
        likeliest = self._order[has_friction[self._order]][0]
        return float(np.concatenate([frictions, read("pair_friction")[:, 0]])[likeliest])

    def changes(
        self, read: FieldReader, change: Callable[[Any], Any], geoms: Array
    ) -> list[FieldChange]:
        """Returns what changes the friction of the contacts of `geoms`, and of no others.

        The ways tried are to change those geoms, to change also all that they touch, and to give
        them priority. The first that gets the most contacts right is taken.
        """
        if overrides_friction(self._layout):
            raise SetupError("The model overrides all contacts' friction, so it takes no `only`.")
        new_frictions, priorities = read("geom_friction")[:, 0].copy(), read("geom_priority").copy()
        before = self._pair_frictions(new_frictions, priorities)
        is_selected = np.isin(self._implicit, geoms).any(axis=0)
        wanted = np.where(is_selected, change(before), before)

        def count_mistakes(frictions: Array, priorities: Array) -> tuple[int, int]:
            """Returns how many main contacts, and how many in all, would get a wrong friction."""
            is_wrong = np.abs(self._pair_frictions(frictions, priorities) - wanted) > 1e-9
            return int((is_wrong & self._is_main_pair[: len(wanted)]).sum()), int(is_wrong.sum())

        candidates: list[tuple[tuple[int, int], list[FieldChange]]] = []
        for changed in (geoms, np.union1d(geoms, self._implicit[:, is_selected])):
            frictions = new_frictions.copy()
            frictions[changed] = change(new_frictions[changed])
            changes: list[FieldChange] = [("geom_friction", (changed, 0), change)]
            candidates.append((count_mistakes(frictions, priorities), changes))
        if all(any(count) for count, _ in candidates):
            leaders, pairs = self._likeliest_pairs(geoms)
            new_frictions[leaders] = wanted[pairs]
            priorities[leaders] = priorities.max() + 1 + self._ground[leaders]
            changes = self._priority_changes(read, leaders, pairs, new_frictions, priorities)
            candidates.append((count_mistakes(new_frictions, priorities), changes))
        (wrong_main_pairs, _), changes = min(candidates, key=lambda way: way[0])
        if wrong_main_pairs:
            raise SetupError(
                "These geoms' contacts differ in friction, so MuJoCo cannot scale just them; give "
                "a `value`, or leave out `only`."
            )
        explicit = np.isin(self._pairs[:, len(wanted) :], geoms).any(axis=0)
        return [*changes, ("pair_friction", (explicit, slice(2)), change)]

    def _pair_frictions(self, frictions: Array, priorities: Array) -> Array:
        """Returns the friction of each implicit pair, given each geom's friction and priority."""
        rule = _MIXING_RULES[getattr(self._layout.opt, "fricmix", 0)]
        return _mix_by_priority(rule, frictions, priorities, *self._implicit)

    def _likeliest_pairs(self, geoms: Array) -> tuple[Array, Array]:
        """Returns the geoms that occur in an implicit pair, and each one's likeliest pair."""
        order = self._order[self._order < self._implicit.shape[1]]
        paired, first = np.unique(self._implicit[:, order].T, return_index=True)
        is_selected = np.isin(paired, geoms)
        return paired[is_selected], order[first[is_selected] // 2]

    def _priority_changes(
        self, read: FieldReader, leaders: Array, pairs: Array, frictions: Array, priorities: Array
    ) -> list[FieldChange]:
        """Returns the changes that give the `leaders` priority, so that their friction decides.

        A geom with priority also decides a contact's softness, so it takes that of its mixed
        contact.
        """
        names = [*_MIXED_FIELDS, *(["geom_solmix"] if hasattr(self._layout, "geom_solmix") else [])]
        fields = {name: read(name)[self._implicit[:, pairs].T] for name in names}
        # The sliding friction is set below, and would only defeat the cache.
        fields["geom_friction"][..., 0] = 1
        rules = tuple(getattr(self._layout.opt, name, None) for name in ("fricmix", "solmix"))
        rows = range(len(pairs))
        keys = [tuple((name, fields[name][row].tobytes()) for name in names) for row in rows]
        mixed = [_mixed_contact_parameters(key, rules) for key in keys]
        dimensions, others, solrefs, solimps = map(np.array, zip(*mixed, strict=True))
        return [
            ("geom_priority", leaders, lambda _: priorities[leaders]),
            ("geom_condim", leaders, lambda _: dimensions),
            ("geom_friction", leaders, lambda _: np.column_stack([frictions[leaders], others])),
            ("geom_solref", leaders, lambda _: solrefs),
            ("geom_solimp", leaders, lambda _: solimps),
        ]


def overrides_friction(model: Any) -> bool:
    """Whether all contacts take their friction from the model's options."""
    return bool(model.opt.enableflags & mujoco.mjtEnableBit.mjENBL_OVERRIDE.value)


def _implicit_pairs(model: Any) -> Array:
    """Returns the pairs of geoms whose contacts mix the geoms' own parameters, as (2, pairs).

    The first geom of each pair moves. Explicit pairs, with their own parameters, are left out.
    """
    collides, ground = can_collide(model), is_ground(model)
    first, second = np.meshgrid(np.flatnonzero(collides & ~ground), np.flatnonzero(collides))
    kind, affinity = model.geom_contype, model.geom_conaffinity
    links = model.body_weldid[model.geom_bodyid]
    matches = ((kind[first] & affinity[second]) | (kind[second] & affinity[first])) > 0
    matches &= (links[first] != links[second]) & (ground[second] | (first < second))
    one, other = (geoms.astype(np.int64) for geoms in (model.pair_geom1, model.pair_geom2))
    explicit = [one * model.ngeom + other, other * model.ngeom + one]
    matches &= ~np.isin(first * model.ngeom + second, explicit)
    return np.array([first[matches], second[matches]])


def _mix_by_priority(
    rule: Any, values: Array, priorities: Array, one: Array, other: Array
) -> Array:
    """Returns each pair's value: that of its geom of higher priority, or `rule` of both."""
    leader = np.where(priorities[one] > priorities[other], one, other)
    is_tie = priorities[one] == priorities[other]
    return np.where(is_tie, rule(values[one], values[other]), values[leader])


@functools.lru_cache(maxsize=64)
def _mixed_contact_parameters(
    fields: tuple[tuple[str, bytes], ...], rules: tuple[int | None, ...]
) -> tuple[int, Array, Array, Array]:
    """Returns the condim, the torsional and rolling friction, solref and solimp of two geoms.

    MuJoCo itself is asked, since its rules for mixing them differ between versions.
    """
    model = mujoco.MjModel.from_xml_string(
        '<mujoco><size memory="64K"/><worldbody><geom size="1"/>'
        '<body pos="0 0 1"><freejoint/><geom size="1"/></body></worldbody></mujoco>'
    )
    for name, values in fields:
        field = getattr(model, name)
        field[:] = np.frombuffer(values, field.dtype).reshape(field.shape)
    for name, rule in zip(("fricmix", "solmix"), rules, strict=True):
        if rule is not None:
            setattr(model.opt, name, rule)
    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    mujoco.mj_collision(model, data)
    contact = data.contact[0]
    return contact.dim, contact.friction[2:4].copy(), contact.solref.copy(), contact.solimp.copy()
