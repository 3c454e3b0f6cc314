"""Writes and reads the checkpoint file, with checksums of itself and of the segments it commits."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
import xxhash
from safetensors import safe_open

from policyfuzz_services.domain.summary import FORMAT, Checkpoint, Summary
from policyfuzz_services.domain.text import escape_surrogates
from policyfuzz_services.runtime.files import refuse_newer_format, write_atomically
from policyfuzz_services.runtime.upgrade import upgrade_checkpoint


class Segment(NamedTuple):
    """One Parquet file of consecutive tests, as a checkpoint lists it."""

    first_id: int
    rows: int
    checksum: str


@dataclass(frozen=True)
class StoredCheckpoint:
    """The content of a checkpoint file."""

    summary: Summary
    state: bytes
    """What the campaign resumes from; empty if it was not asked for."""
    segments: list[Segment] | None
    """The committed segments, or None if the file has no checksums and so lists none."""


def write_checkpoint(file: Path, checkpoint: Checkpoint, segments: list[Segment]) -> None:
    """Replaces the checkpoint file atomically, which commits these segments."""
    summary = checkpoint.summary.replace(id=escape_surrogates(checkpoint.summary.id))
    tensors = {
        "format": json.dumps(FORMAT).encode(),
        "summary": summary.model_dump_json(exclude_computed_fields=True).encode(),
        "segments": json.dumps(segments).encode(),
        "state": checkpoint.state,
    }
    checksums = {name: xxhash.xxh3_64_hexdigest(data) for name, data in tensors.items()}
    tensors["checksums"] = json.dumps(checksums).encode()
    arrays = {name: np.frombuffer(data, dtype=np.uint8) for name, data in tensors.items()}
    write_atomically(file, safetensors.numpy.save(arrays))


def read_checkpoint(file: Path, with_state: bool) -> StoredCheckpoint:
    """Reads a checkpoint file, and verifies the checksums of what it reads.

    The state can be large, so it is read only `with_state`.
    """
    with safe_open(file, "numpy") as opened:
        names = set(opened.keys())
        wanted = names if with_state else names - {"state"}
        tensors = {name: opened.get_tensor(name).tobytes() for name in wanted}
    # Either name suffices, so that damage to one does not pass for a file without checksums.
    if names & {"checksums", "segments"}:
        checksums = json.loads(tensors.pop("checksums"))
        if set(checksums) != names - {"checksums"} or any(
            xxhash.xxh3_64_hexdigest(data) != checksums[name] for name, data in tensors.items()
        ):
            raise ValueError("it does not match its checksums")
    if "format" in tensors:
        refuse_newer_format(json.loads(tensors["format"]), FORMAT, str(file))
    else:
        upgrade_checkpoint(tensors)
    segments = None
    if "segments" in tensors:
        segments = [Segment(*entry) for entry in json.loads(tensors["segments"])]
    summary = Summary.model_validate_json(tensors["summary"])
    return StoredCheckpoint(summary, tensors["state"] if with_state else b"", segments)
