"""What the conversion of a campaign's bundle had to guess, for when the bundle is used again."""

from pathlib import Path

from policyfuzz_services.domain.notices import policies
from policyfuzz_services.domain.notices.notice import Notice, NoticeKind
from policyfuzz_services.domain.summary import Manifest
from policyfuzz_services.runtime.documents import read_document

_OF_CONVERSION = {kind.code for kind in vars(policies).values() if isinstance(kind, NoticeKind)}


def doubts_of_first_conversion(bundle: Path) -> list[Notice]:
    """Returns the blocking notices about a bundle in the manifest of the campaign that holds it."""
    folder = bundle.absolute().parent
    if folder.name != "policies" or not (file := folder.parent / "manifest.json").is_file():
        return []
    spec = read_document(file, Manifest, "restore it from a copy").spec
    stored = (
        notice for own in spec.policies if own.policy == bundle.stem for notice in own.notices
    )
    return [notice for notice in stored if notice.can_block and notice.code in _OF_CONVERSION]
