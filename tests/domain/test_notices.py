import sys

import pytest

from policyfuzz_services import jobs
from policyfuzz_services.domain.notices.notice import (
    NoticeKind,
    WithNotices,
    notice_kinds,
    parse_codes,
    unknown_code_message,
)

LATE = NoticeKind("late", "caution", "Late", "{names} miss {share:%} of {cases:,} cases.")


@pytest.fixture
def add_job_with_notice(tmp_path, monkeypatch):
    def add(code):
        (tmp_path / "added").mkdir()
        (tmp_path / "added" / "__init__.py").touch()
        (tmp_path / "added" / "notices.py").write_text(
            f"from {NoticeKind.__module__} import NoticeKind\n"
            f"KIND = NoticeKind({code!r}, 'caution', 'Added', 'Added.')\n"
        )
        monkeypatch.setattr(jobs, "__path__", [*jobs.__path__, str(tmp_path)])

    yield add
    for name in ("added", "added.notices"):
        sys.modules.pop(f"{jobs.__name__}.{name}", None)
    vars(jobs).pop("added", None)


def test_the_catalogue_has_the_shared_kinds_and_those_of_services_and_jobs():
    assert {"one-env-seed", "statistics-missing", "subset-assumption"} <= set(notice_kinds())


def test_a_new_job_brings_its_notices_along(add_job_with_notice):
    assert unknown_code_message(["brand-new"])
    add_job_with_notice("brand-new")
    assert unknown_code_message(["brand-new"]) is None


def test_two_kinds_cannot_share_a_code(add_job_with_notice):
    add_job_with_notice("one-env-seed")
    with pytest.raises(ValueError, match="one-env-seed"):
        notice_kinds()


def test_codes_are_read_in_any_spelling_and_a_wrong_one_gets_the_nearest():
    assert parse_codes(["Cut_Short, one-env-seed"]) == ["cut-short", "one-env-seed"]
    assert "'cut-short'" in unknown_code_message(["cut-shrot"])


def test_a_notice_keeps_its_facts_and_formats_them():
    notice = LATE(names=("a", "b"), share=0.9996, cases=2_500)
    assert notice.facts == {"names": ["a", "b"], "share": 0.9996, "cases": 2_500}
    assert notice.message == "a, b miss 99.96% of 2,500 cases."


def test_a_result_reads_its_own_json():
    result = WithNotices(notices=[LATE(names=[], share=0.5, cases=2)])
    assert result.cautions
    assert WithNotices.model_validate_json(result.model_dump_json()) == result


def test_a_caution_without_its_notice_is_refused_and_not_lost():
    with pytest.raises(ValueError, match="without their notices"):
        WithNotices.model_validate({"cautions": ["It may be set up wrongly."]})
