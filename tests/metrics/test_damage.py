"""Damage to a stored campaign is noticed, and any error's text is stored."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

import policyfuzz
from policyfuzz_services.domain.errors import SetupError
from policyfuzz_services.domain.text import clean_message
from policyfuzz_services.metrics.store.directory import CampaignDirectory
from tests.analysis.stored import crashing, write_campaign
from tests.support.services import services_in, toy
from tests.support.toys import line

RELEASED = Path(__file__).parents[1] / "released" / "format-1"


def flip(file, position=None, bit=0):
    data = bytearray(file.read_bytes())
    data[len(data) // 2 if position is None else position] ^= 1 << bit
    file.write_bytes(data)


@pytest.fixture
def stored(tmp_path):
    """It has two segments, and the first holds enough crashes for a reader that stops early."""
    return write_campaign(tmp_path / "stored", crashing(12))


@pytest.mark.parametrize("name", ["checkpoint.safetensors", "tests/000000000006.parquet"])
def test_no_flipped_bit_changes_what_is_read(stored, name):
    def read():
        directory = CampaignDirectory(stored.path)
        return directory.verify(), directory.checkpoint()

    file, due, rng = stored.path / name, read(), np.random.default_rng(0)
    size = file.stat().st_size
    for position in range(0, size, 1 + size // 300):
        flip(file, position, bit := int(rng.integers(8)))
        try:
            assert read() == due
        except SetupError as error:
            assert f"{file} is missing or damaged" in str(error)
        flip(file, position, bit)


def test_a_segment_that_is_cut_missing_or_from_elsewhere_is_noticed(stored, tmp_path):
    campaign, last = policyfuzz.Campaign(stored.path), stored.segment_file(6)
    assert len(campaign.tests()) == 12
    other = write_campaign(tmp_path / "other", crashing(11))
    for data in (last.read_bytes()[:-1], b"", *(f.read_bytes() for f in other.segments().values())):
        last.write_bytes(data)
        with pytest.raises(SetupError, match=last.name):
            campaign.tests()
    last.unlink()
    with pytest.raises(SetupError, match="is missing"):
        campaign.tests()


@pytest.mark.parametrize("command", ["export", "show", "report", "replay", "triage", "resume"])
def test_each_command_refuses_damage_before_it_prints_anything(cli, stored, command):
    flip(stored.segment_file(6))
    refused = cli(command, stored.path, status=2)
    assert "000000000006.parquet is missing or damaged" in refused.stderr and not refused.stdout


@pytest.mark.slow
@pytest.mark.parametrize("name", ["random-1", "portfolio-1"])
def test_a_changed_value_in_a_campaign_of_the_first_release_is_noticed(cli, tmp_path, name):
    study = shutil.copytree(RELEASED / "study", tmp_path / "study")
    table = pq.read_table(file := study / "campaigns" / name / "tests" / "000000000000.parquet")
    returns = table["return"].to_numpy() + (np.arange(len(table)) == 7)
    pq.write_table(table.set_column(table.column_names.index("return"), "return", [returns]), file)
    for arguments in (["study", study], ["resume", file.parents[1]], ["show", file.parents[1]]):
        assert "do not give its digest" in cli(*arguments, status=2).stderr


def test_damage_to_the_saved_state_is_noticed_on_resuming(cli, local):
    summary = local.run(env=line("raise"), agent=toy(local, "bold"), tests=999, max_errors=1)
    file = local.root / summary.id / "checkpoint.safetensors"
    flip(file, file.read_bytes().index(safetensors.numpy.load_file(file)["state"].tobytes()) + 999)
    assert "its checksums" in cli("resume", file.parent, "--trust-code", status=2).stderr


@pytest.mark.slow
def test_a_server_neither_resumes_nor_hands_out_a_damaged_campaign(tmp_path):
    with (
        services_in(tmp_path, over_grpc=True) as services,
        policyfuzz.Server(services.addresses["campaign"]) as server,
    ):
        agent = toy(services, "bold")
        summary = services.run(env=line("raise"), agent=agent, tests=999, max_errors=1)
        flip(CampaignDirectory(services.root / summary.id).segment_file(0))
        with pytest.raises(SetupError, match="damaged"):
            server.resume(summary.id)
        with pytest.raises(SetupError, match="damaged"):
            server.download(summary.id, tmp_path / "copy")
    assert not (tmp_path / "copy").exists()


@given(st.text(st.characters(exclude_categories=[])), st.sampled_from([1, 5_000]))
def test_any_text_becomes_short_utf_8_and_then_stays_as_it_is(text, repeats):
    stored = clean_message(text * repeats)
    assert len(stored.encode()) <= 4_000 and "\0" not in stored and clean_message(stored) == stored
