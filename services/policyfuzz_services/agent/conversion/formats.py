"""Detects the format of a model file from its content, without loading it.

The import path through which a trusted checkpoint finds its classes is set here too.
"""

import importlib
import json
import re
import sys
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from policyfuzz_services.domain import errors, limits
from policyfuzz_services.domain.errors import SetupError, describe

EXPORT_ADVICE = (
    "load it in a Python function from an observation to an action and name that as module:name, "
    "or export it to ONNX"
)
# The formats that can be converted. The first three are also their usual suffixes.
SB3_CHECKPOINT, ONNX, BUNDLE = ".zip", ".onnx", ".safetensors"
TORCHSCRIPT, RSL_RL, LEAPP = "a TorchScript module", "an rsl_rl checkpoint", "a LEAPP export"
_START_BYTES = 1 << 16
# Patterns for the name of a member of a zip archive; the first that matches decides.
_ARCHIVES = {
    r"[^/]+/(constants\.pkl|code/.*)": TORCHSCRIPT,
    r"([^/]+/)?(archive_format|serialized_exported_program\.json)": "a torch.export program",
    r"[^/]+/data\.pkl": "a file of torch.save",
    r"model\.weights\.h5": "a Keras model",
    r"parameter_list": "a model of Stable Baselines 2, for TensorFlow",
    r".*\.npy": "an archive of NumPy arrays",
}
# Patterns for the first bytes.
_STARTS = {
    rb"\x89HDF": "an HDF5 file, such as Keras writes",
    rb"\x93NUMPY": "a NumPy array",
    rb"....TFL3": "a TensorFlow Lite model",
    rb"....ORTM": "a model in ONNX Runtime's own format",
    rb"\x80\x02\x8a\x0al\xfc\x9cF": "a file of torch.save",
    rb"\x80[\x02-\x05]": "a Python pickle",
    rb"\x1f\x8b\x08": "a gzip archive",
    rb"[\x81-\x8f\x91-\x9f].{0,20}params": "a file of Flax parameters",
}
_SUFFIXES = {
    ".pb": "a TensorFlow graph",
    ".msgpack": "a MessagePack file",
    ".json": "a JSON file",
    ".joblib": "a file of joblib",
}


def require_model_file(path: Path) -> Path:
    """Returns `path` if it is a file within the size limit for models, and raises otherwise."""
    if not path.is_file():
        raise SetupError(f"There is no file {path}.")
    refuse_large(path, path.stat().st_size)
    return path


def refuse_large(path: Path, size: int, verb: str = "is") -> None:
    """Raises LimitError if `size` bytes are over the limit for a model.

    The message says that `path` "is" or "unpacks to" that size, as `verb` has it.
    """
    if size > limits.MODEL_BYTES:
        raise errors.size_limit_error(f"{path} {verb}", size, limits.MODEL_BYTES)


def refuse_large_archive(archive: zipfile.ZipFile, path: Path) -> None:
    """Raises LimitError if an archive in the file `path` unpacks to more than a model may."""
    refuse_large(path, sum(member.file_size for member in archive.infolist()), "unpacks to")


def detect_format(path: Path) -> str:
    """Returns a model file's format, such as `SB3_CHECKPOINT`, `ONNX` or `BUNDLE`.

    Any other file is refused with a message that says what it is.
    """
    try:
        with require_model_file(path).open("rb") as file:
            start = file.read(_START_BYTES)
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from error
    suffix = path.suffix.lower()
    if start.startswith(b"version https://git-lfs"):
        problem = "only its Git LFS pointer is here"
        raise SetupError(f"{path} is damaged: {problem}; run `git lfs pull`.")
    if start[8:9] == b"{" and (names := _tensor_names(path)) is not None:
        if "description" in names:
            return BUNDLE
        raise _unsupported_format(path, "a safetensors file of another library's weights")
    if start.startswith(b"PK"):
        named_format = suffix if suffix in (ONNX, BUNDLE) else SB3_CHECKPOINT
        return _detect_archive_format(path) or named_format
    if start.startswith(b"\x80") and b"VecNormalize" in start[:512]:
        raise SetupError(
            f"{path} holds VecNormalize's statistics; name it with --statistics, and the "
            "checkpoint with --agent."
        )
    for pattern, kind in _STARTS.items():
        if re.match(pattern, start, re.DOTALL):
            raise _unsupported_format(path, kind)
    if suffix in (SB3_CHECKPOINT, ONNX, BUNDLE):
        return suffix
    if suffix in (".yaml", ".yml") and re.search(rb"(?m)^(\xef\xbb\xbf)?(models|pipeline):", start):
        return LEAPP
    if suffix == ".py":
        raise SetupError(f"{path} is Python code; name the function in it, as {path.name}:NAME.")
    # An ONNX model begins with its version.
    if start.startswith(b"\x08") and suffix not in _SUFFIXES:
        return ONNX
    raise _unsupported_format(path, _SUFFIXES.get(suffix, "a file of an unknown kind"))


def holds_code(path: Path) -> bool:
    """Whether a model file is TorchScript, which needs --trust-code."""
    with suppress(SetupError):
        return detect_format(path) == TORCHSCRIPT
    return False


@contextmanager
def refuse_on_error(problem: str, advice: str = "") -> Iterator[None]:
    """Turns a library's error in the block into a SetupError with the problem and the advice."""
    try:
        yield
    except errors.PolicyfuzzError:
        raise
    except Exception as error:
        ending = f"; {advice}." if advice else "."
        raise SetupError(f"{problem} ({describe(error):.200}){ending}") from error


@contextmanager
def temporary_import_path(folders: Iterable[Path]) -> Iterator[None]:
    """Puts `folders` on `sys.path` for the block, then unloads the modules imported from them.

    A trusted checkpoint thus finds its classes in the user's folders, as a script there would.
    """
    wanted = dict.fromkeys(str(folder.resolve()) for folder in folders if folder.is_dir())
    added = [folder for folder in wanted if folder not in sys.path]
    already_imported = set(sys.modules)
    sys.path[:0] = added
    importlib.invalidate_caches()
    try:
        yield
    finally:
        # The next checkpoint may have another module of the same name beside it.
        imported = sys.modules.keys() - already_imported
        local = {name for name in imported if "." not in name and _was_imported_from(name, added)}
        for name in imported:
            if name.partition(".")[0] in local:
                del sys.modules[name]
        sys.path[:] = [folder for folder in sys.path if folder not in added]


def _detect_archive_format(path: Path) -> str | None:
    """Returns `TORCHSCRIPT` or `RSL_RL` for such a zip archive, and refuses one of another library.

    A Stable-Baselines3 checkpoint and a damaged archive give None.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            if "data" in names and "parameter_list" not in names:
                return None
            refuse_large_archive(archive, path)
            for pattern, kind in _ARCHIVES.items():
                if name := next((name for name in names if re.fullmatch(pattern, name)), None):
                    if name.endswith("data.pkl"):
                        with archive.open(name) as pickled:
                            kind = _describe_torch_file(pickled.read(_START_BYTES))
                    if kind in (TORCHSCRIPT, RSL_RL):
                        return kind
                    raise _unsupported_format(path, kind)
    except zipfile.BadZipFile:
        return None
    raise SetupError(
        f"{path} is a zip archive, but no Stable-Baselines3 checkpoint; if it holds one, "
        f"unpack it. For a model of another library, {EXPORT_ADVICE}."
    )


def _describe_torch_file(pickled: bytes) -> str:
    """Returns `RSL_RL`, or words for what else the pickle in a file of torch.save holds."""
    if re.search(b"(model|actor|student)_state_dict", pickled):
        return RSL_RL
    content = "a whole module" if b"_forward_hooks" in pickled else "weights, or a state_dict"
    return f"a file of torch.save ({content})"


def _tensor_names(path: Path) -> list[str] | None:
    """Returns the tensor names in a safetensors file, or None if it has no valid header."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        try:
            return list(json.loads(file.read(min(size, limits.MODEL_BYTES))))
        except (ValueError, RecursionError):
            return None


def _unsupported_format(path: Path, kind: str) -> SetupError:
    """Returns the error for a file of a kind that cannot be converted."""
    return SetupError(f"{path} is {kind}, which policyfuzz does not load; {EXPORT_ADVICE}.")


def _was_imported_from(name: str, folders: list[str]) -> bool:
    """Whether the loaded top-level module `name` lies directly in one of `folders`."""
    spec = getattr(sys.modules[name], "__spec__", None)
    places = spec and (spec.submodule_search_locations or [spec.origin or ""])
    return any(str(Path(place).parent) in folders for place in places or ())
