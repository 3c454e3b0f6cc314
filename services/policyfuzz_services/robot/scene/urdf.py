"""Prepares a URDF for MuJoCo's own reader, and says where its meshes may lie."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from xml.etree.ElementTree import Element, SubElement

from policyfuzz_services.domain.errors import SetupError

URDF_ROOT = "robot"
UNREAD_CONSTRAINTS = ("equality", "tendon")
"""The sections of a `<mujoco>` block that couple joints, and that MuJoCo does not read in URDF."""
_READ_SECTIONS = ("compiler", "option", "size")
_WORLD = "world"
_PACKAGE_DEPTH = 3
"""How many of the folders around a URDF may be its package under another name."""


def clean_urdf(root: Element, name: str) -> str:
    """Reduces a URDF to what MuJoCo reads, and returns the `meshdir` that it stated."""
    if any(element.tag.startswith("xacro:") for element in root.iter()):
        raise _xacro_error(name)
    blocks = root.findall("mujoco")
    root.attrib = {"name": root.get("name", "robot")}
    root[:] = [child for child in root if child.tag in ("link", "joint", "material")]
    values = (value for element in root.iter() for value in element.attrib.values())
    if any("${" in value for value in values):
        raise _xacro_error(name)
    if root.find("link") is None:
        raise SetupError(f"{name} is a URDF with no link.")
    for material in root.iter("material"):
        material[:] = material.findall("color")
    _keep_unique_geom_names(root)
    _name_world(root)
    for limit in root.iterfind("joint/limit"):
        # Exporters write equal bounds for none. MuJoCo agrees, but warns in a log file.
        if limit.get("lower") == limit.get("upper"):
            limit.attrib = {k: v for k, v in limit.attrib.items() if k not in ("lower", "upper")}

    sections = {section.tag: section for block in blocks for section in block}
    compiler = sections.setdefault("compiler", Element("compiler"))
    meshdir = compiler.get("meshdir", compiler.get("assetdir", ""))
    for key in ("assetdir", "meshdir", "texturedir", "strippath"):
        compiler.attrib.pop(key, None)
    # A fused link would lose its name, which a policy may use for its anchor or its IMU.
    compiler.attrib |= {"fusestatic": "false", "discardvisual": "false"}
    # Other simulators accept inertias that break the triangle inequality, so files have them.
    compiler.attrib.setdefault("balanceinertia", "true")
    block = SubElement(root, "mujoco")
    block.extend(sections[tag] for tag in _READ_SECTIONS if tag in sections)
    block.extend(Element(tag) for tag in UNREAD_CONSTRAINTS if len(sections.get(tag, ())))
    return meshdir.replace("\\", "/")


def mesh_places(stated: str, folder: Path, meshdir: str, assets: Sequence[Path]) -> list[Path]:
    """Returns where a mesh of the URDF in `folder` may lie, with the likeliest place first."""
    stated = stated.strip().replace("\\", "/").removeprefix("file://")
    if stated.startswith("$(find "):
        stated = "package://" + stated.removeprefix("$(find ").replace(")", "", 1)
    scheme, _, path = stated.rpartition("://")
    file, around = PurePosixPath(path), [folder.absolute(), *folder.absolute().parents]
    places = [folder / meshdir / file, folder / file]
    if scheme:
        package, _, inner = path.partition("/")
        places = [parent / inner for parent in around if parent.name == package] + places
        places += [parent / file for parent in around]
        places += [parent / inner for parent in around[:_PACKAGE_DEPTH]]
        places += [spare / inner for spare in assets]
    else:
        places.append(folder / ".." / file)
    places += [spare / file for spare in assets]
    return [*places, folder / meshdir / file.name] if meshdir else places


def _xacro_error(name: str) -> SetupError:
    """Returns the error for a file that still has macros."""
    return SetupError(
        f"{name} is a xacro file. Expand it with `xacro FILE > robot.urdf`, and name that URDF."
    )


def _keep_unique_geom_names(root: Element) -> None:
    """Removes the names of visuals and repeated names, about which MuJoCo would print warnings."""
    seen: set[str] = set()
    for visual in root.iter("visual"):
        visual.attrib.pop("name", None)
    for collision in root.iter("collision"):
        if (name := collision.get("name", "")) in seen:
            collision.attrib.pop("name", None)
        seen.add(name)


def _name_world(root: Element) -> None:
    """Renames a root link such as `odom` to `world` if it carries a floating joint.

    MuJoCo allows a free joint only on a child of the world.
    """
    links = {link.get("name"): link for link in root.findall("link")}
    children = {child.get("link") for child in root.findall("joint/child")}
    for parent in root.findall("joint[@type='floating']/parent"):
        name = parent.get("link")
        if _WORLD not in links and name in links and name not in children:
            links[_WORLD] = links[name]
            links[name].set("name", _WORLD)
            for other in root.findall("joint/parent"):
                if other.get("link") == name:
                    other.set("link", _WORLD)
