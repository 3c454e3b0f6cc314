"""Reads a campaign directory, also while the campaign runs. docs/format.md describes it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open

from policyfuzz_services.core.documents import damaged, read_document
from policyfuzz_services.core.errors import NotFoundError, SetupError
from policyfuzz_services.core.summary import Checkpoint, Manifest, Summary
from policyfuzz_services.metrics.policies import PolicyFolder

IS_PASS = pc.field("outcome") == "pass"
IS_CRASH = pc.field("outcome") == "crash"
COUNTS = IS_CRASH & (pc.field("verdict") != "unconfirmed")
"""The crashes that count against the agent."""
_REMEDY = "restore it from a copy"


class CampaignDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest_file = path / "manifest.json"
        self.checkpoint_file = path / "checkpoint.safetensors"
        self.lock_file = path / ".lock"
        self.tests_folder = path / "tests"
        self.policies_folder = path / "policies"
        self.policies = PolicyFolder(self.policies_folder)

    @cached_property
    def manifest(self) -> Manifest:
        if (self.path / "study.json").is_file():
            raise NotFoundError(f"{self.path} is a study; use policyfuzz study or report on it.")
        if not self.manifest_file.is_file():
            raise NotFoundError(f"There is no campaign in {self.path}.")
        return read_document(self.manifest_file, Manifest, _REMEDY)

    def summary(self) -> Summary:
        summary = self._checkpoint(with_state=False).summary
        if summary.active and not self._is_locked():
            # Read again: it may have ended, and released the lock, since.
            summary = self._checkpoint(with_state=False).summary
            return summary.killed() if summary.active else summary
        return summary

    def checkpoint(self) -> Checkpoint:
        return self._checkpoint(with_state=True)

    def owns(self, file: Path) -> bool:
        """Whether writing `file` would damage the campaign."""
        file, own = file.resolve(), self.path.resolve()
        parts = (self.manifest_file, self.checkpoint_file, self.tests_folder, self.policies_folder)
        return any(file.is_relative_to(own / part.name) for part in parts)

    def segment_file(self, first_id: int) -> Path:
        return self.tests_folder / f"{first_id:012d}.parquet"

    def segments(self) -> dict[int, Path]:
        """Maps first ids to files, in order, committed or not."""
        files = sorted(self.tests_folder.glob(f"{'[0-9]' * 12}.parquet"))
        return {int(file.stem): file for file in files}

    def tables(
        self, columns: list[str] | None = None, where: pc.Expression | None = None
    ) -> Iterator[pa.Table]:
        """Yields the committed tests in order, one segment at a time."""
        committed = self._checkpoint(with_state=False).summary.tests
        segments, next_id = self.segments(), 0
        while next_id < committed:
            if next_id not in segments:
                raise SetupError(f"{self.segment_file(next_id)} is missing from the campaign.")
            with _reading(segments[next_id]):
                table = pq.read_table(segments[next_id], columns=columns, filters=where)
                next_id += pq.read_metadata(segments[next_id]).num_rows
            yield table

    def columns(self) -> list[str]:
        """The names of the stored columns; none before the first segment."""
        if not (first := self.segments().get(0)):
            return []
        with _reading(first):
            return list(pq.read_schema(first).names)

    def _checkpoint(self, with_state: bool) -> Checkpoint:
        _ = self.manifest  # It refuses a folder that is no campaign, or one of a later format.
        with _reading(self.checkpoint_file), safe_open(self.checkpoint_file, "numpy") as file:
            summary = Summary.model_validate_json(file.get_tensor("summary").tobytes())
            # The first release did not tell cautions from other remarks.
            cautions = summary.remarks
            if "cautions" in file.keys():  # noqa: SIM118 (it is no mapping)
                cautions = json.loads(file.get_tensor("cautions").tobytes())
            state = file.get_tensor("state").tobytes() if with_state else b""
        # The folder may have been renamed or copied.
        return Checkpoint(summary.replace(id=self.path.absolute().name, cautions=cautions), state)

    def _is_locked(self) -> bool:
        if not self.lock_file.exists():
            return False
        try:
            with FileLock(self.lock_file, timeout=0):
                return False
        except Timeout:
            return True
        except OSError:
            return False


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        raise damaged(file, error, _REMEDY) from error
