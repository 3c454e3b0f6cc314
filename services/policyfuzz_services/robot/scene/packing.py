"""Packs an MJCF scene with all that it includes into one file, which names nothing outside."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from policyfuzz_services.domain import limits
from policyfuzz_services.domain.errors import SetupError, describe, size_limit_error

MAIN_FILE = "scene.xml"
_FOLDERS = ("assetdir", "meshdir", "texturedir")
_NAMED_BY_FILE = ("mesh", "texture", "hfield", "skin")
_PACKED_NAME = re.compile(rf"{re.escape(MAIN_FILE)}|asset-\d+(\.[a-z0-9]+)?")
_MAX_INCLUDES = 200
# MuJoCo's parser allows `--` in a comment, and space before the declaration.
_COMMENT = re.compile(rb"<!--.*?-->", re.DOTALL)


def pack_scene(path: Path, assets: Path | None = None, only_in: Path | None = None) -> bytes:
    """Returns an MJCF scene with all its includes and assets as the bytes of one file.

    The same files give the same bytes, wherever they lie. A mesh or texture that is not where the
    scene says is taken from `assets`, by its file name. With `only_in`, a file outside that folder
    is refused.
    """
    packer = _Packer(assets, only_in)
    try:
        files = {MAIN_FILE: packer.pack_model(path), **packer.files}
    except RecursionError:
        raise SetupError(f"{path} includes itself, or is nested too deeply.") from None
    packed = safetensors.numpy.save({n: np.frombuffer(d, np.uint8) for n, d in files.items()})
    unpack_scene(packed, str(path))
    return packed


def is_scene(data: bytes) -> bool:
    """Whether uploaded bytes are a packed scene, and not a policy."""
    header = data[8 : 8 + min(int.from_bytes(data[:8], "little"), limits.MESSAGE_BYTES)]
    return f'"{MAIN_FILE}"'.encode() in header


def unpack_scene(data: bytes, name: str = "The scene") -> dict[str, bytes]:
    """Returns the files of a packed scene by name.

    It refuses a scene that could make MuJoCo read another file or load a plug-in.
    """
    if len(data) > limits.SCENE_BYTES + limits.MIB:
        raise size_limit_error(f"{name} is", len(data), limits.SCENE_BYTES)
    try:
        files = {key: array.tobytes() for key, array in safetensors.numpy.load(data).items()}
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise SetupError(f"{name} is damaged ({describe(error):.100}).") from error
    if MAIN_FILE not in files or not all(map(_PACKED_NAME.fullmatch, files)):
        raise SetupError(f"{name} is no scene that policyfuzz has packed.")
    for key in (key for key in files if key.endswith(".xml")):
        root = _parse_mjcf(files[key], name)
        for element in root.iter():
            _refuse_outside_references(element, files, name)
        # Written anew, so that MuJoCo cannot read anything into it that was not seen here.
        files[key] = ElementTree.tostring(root)
    return files


def _refuse_outside_references(element: Element, files: dict[str, bytes], name: str) -> None:
    """Raises `SetupError` if an XML element names a plug-in, or a file that is not in `files`."""
    if element.tag == "plugin" or "plugin" in element.attrib:
        raise SetupError(f"{name} uses a MuJoCo plug-in, which policyfuzz does not load.")
    named = [element.attrib[key] for key in _file_attributes(element)]
    is_model = element.tag == "model"
    if (
        element.tag == "include"
        or any(key in element.attrib for key in _FOLDERS)
        or any(file not in files or file.endswith(".xml") != is_model for file in named)
        or (is_model and element.get("content_type", "text/xml") != "text/xml")
    ):
        raise SetupError(f"In <{element.tag:.40}>, {name} names a file outside itself.")


def _file_attributes(element: Element) -> list[str]:
    """Returns the element's attribute names that refer to a file, such as `fileup`."""
    return [key for key, value in element.attrib.items() if key.startswith("file") and value]


def _parse_mjcf(data: bytes, name: str) -> Element:
    """Parses MJCF as leniently as MuJoCo does, and raises `SetupError` for anything else."""
    try:
        text = _COMMENT.sub(lambda comment: b"\n" * comment[0].count(b"\n"), data)
        root = ElementTree.fromstring(text.lstrip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise SetupError(f"{name} is not XML: {error}.") from error
    if root.tag not in ("mujoco", "mujocoinclude"):
        if root.tag == "robot":
            raise SetupError(
                f"{name} is URDF, not MJCF; convert it with MuJoCo, and add a free joint and a "
                "floor."
            )
        raise SetupError(f"{name} is not MJCF.")
    return root


class _Packer:
    """Collects a scene's files under neutral names, within the limits on size and location."""

    def __init__(self, assets: Path | None, only_in: Path | None) -> None:
        self._assets, self._only_in = assets, only_in
        self.files: dict[str, bytes] = {}
        self._names: dict[Path, str] = {}
        self._replaced: dict[Path, Path] = {}
        self._size = self._includes = 0

    def pack_model(self, path: Path) -> bytes:
        """Returns the XML of a model with its includes inlined, and collects its assets."""
        root = self._read_xml(path)
        origins = dict(self._inline_includes(root, path.parent, path.parent))
        compiler: dict[str, str] = {}
        for element in root.iter("compiler"):
            compiler |= element.attrib
            element.attrib = {k: v for k, v in element.attrib.items() if k not in _FOLDERS}
        for element in root.iter():
            folder = ""
            if element.tag != "model":
                setting = "texturedir" if element.tag == "texture" else "meshdir"
                folder = compiler.get(setting, compiler.get("assetdir", "")).replace("\\", "/")
            for key in _file_attributes(element):
                file = PurePosixPath(element.attrib[key].replace("\\", "/"))
                if element.tag in _NAMED_BY_FILE and key == "file" and not element.get("name"):
                    element.set("name", file.stem)
                file = PurePosixPath(file.name) if compiler.get("strippath") == "true" else file
                source = _find_file(file, path.parent / folder, origins[element])
                if element.tag in _NAMED_BY_FILE and not source.is_file():
                    source = self._find_in_assets(source, element.tag)
                element.set(key, self._add_file(source, element.tag == "model"))
        return bytes(ElementTree.tostring(root))

    def _find_in_assets(self, missing: Path, kind: str) -> Path:
        """Returns the file in the assets folder that has a missing file's name, or raises."""
        if self._assets and (substitute := self._assets / missing.name).is_file():
            if (first := self._replaced.setdefault(substitute, missing)) != missing:
                raise SetupError(
                    f"The scene names both {first} and {missing}, and {substitute} cannot stand "
                    "for both; rename one of them."
                )
            return substitute
        advice = "; if it lies elsewhere, name that folder as env.robot.assets"
        if self._assets:
            advice = f", nor is {missing.name} in {self._assets}"
        raise SetupError(f"There is no {kind} file {missing}{advice}.")

    def _inline_includes(
        self, parent: Element, top: Path, folder: Path
    ) -> Iterator[tuple[Element, Path]]:
        """Replaces the includes, and yields each element with the folder of its own file."""
        yield parent, folder
        children = []
        for child in parent:
            if child.tag == "include":
                name = PurePosixPath(child.get("file", "").replace("\\", "/"))
                file = _find_file(name, top, folder)
                yield from self._inline_includes(included := self._read_xml(file), top, file.parent)
                children += list(included)
            else:
                yield from self._inline_includes(child, top, folder)
                children.append(child)
        parent[:] = children

    def _read_xml(self, path: Path) -> Element:
        """Reads and parses one MJCF file, counting it against the limit on includes."""
        self._includes += 1
        if self._includes > _MAX_INCLUDES:
            raise SetupError(f"{path} includes itself, or over {_MAX_INCLUDES:,} files.")
        return _parse_mjcf(self._read(path), str(path))

    def _add_file(self, path: Path, is_model: bool) -> str:
        """Adds an asset or an attached model to `files` once, and returns its packed name."""
        if path not in self._names:
            data = self.pack_model(path) if is_model else self._read(path)
            self._names[path] = name = f"asset-{len(self.files)}{path.suffix.lower()}"
            self.files[name] = data
        return self._names[path]

    def _read(self, path: Path) -> bytes:
        """Returns a file's bytes, or raises if it is forbidden, missing or too large."""
        if self._only_in and not path.resolve().is_relative_to(self._only_in.resolve()):
            raise SetupError(f"The scene names {path.name}, which is not among its files.")
        if not path.is_file():
            raise SetupError(f"There is no scene file {path}.")
        self._size += path.stat().st_size
        if self._size > limits.SCENE_BYTES:
            raise size_limit_error(
                "With its meshes the scene is at least", self._size, limits.SCENE_BYTES
            )
        try:
            data = path.read_bytes()
        except OSError as error:
            raise SetupError(f"Cannot read {path}: {error.strerror}.") from error
        if data.startswith(b"version https://git-lfs"):
            raise SetupError(f"Only the Git LFS pointer of {path} is here; run `git lfs pull`.")
        return data


def _find_file(file: PurePosixPath, *folders: Path) -> Path:
    """Returns the path of `file` in the first folder that has it, or else in the first folder.

    As MuJoCo does, the packer looks beside the main file, and then beside the included one.
    """
    places = [folder / file for folder in folders]
    # MuJoCo lets `..` cancel a folder that does not exist.
    shortened = [Path(os.path.normpath(place)) for place in places]
    return next((place for place in [*shortened, *places] if place.is_file()), shortened[0])
