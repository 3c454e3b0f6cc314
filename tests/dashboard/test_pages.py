"""Each page and action in Chromium, on a folder and on a server. The tests run in order."""

import csv
import re
import shlex
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest
from playwright.sync_api import expect

from policyfuzz import Campaign
from policyfuzz_services.runtime.files import bundled_agents
from tests.dashboard.serving import dashboard
from tests.support.stack import Stack

# Markup and quotes, which must stay text.
NAME = "<b>car & 'wind' #1"
CAR = """
env:
  name: mountain-car
  horizon: 150
  disturbances:
    lag: {kind: action_delay, by: {range: [0, 12]}}
  requirements:
    slow: always(abs(observation[1]) < 0.05)
agent: models/mine.safetensors
validator: none
strategy: random
force: true
"""


@dataclass
class Site:
    address: str
    folder: Path
    stack: Stack | None

    def name(self, own):
        return own if self.stack else f"campaigns/{own}"

    def stored(self, own):
        return Campaign(self.folder / "campaigns" / own)

    def open(self, page, own):
        page.goto(self.address)
        page.get_by_role("link", name=self.name(own), exact=True).click()


@pytest.fixture(scope="module", params=["folder", "server"])
def site(request, browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    with ExitStack() as opened:
        stack = request.param == "server" and opened.enter_context(Stack(folder, workers=1))
        options = [f"--server={stack.server}"] if stack else []
        yield Site(opened.enter_context(dashboard(folder, *options)), folder, stack or None)


def submit(page, site, name, text, agent="mountain-car-dqn", **files):
    def upload(name, data):
        return {"name": name, "mimeType": "application/octet-stream", "buffer": data}

    page.goto(site.address)
    page.get_by_role("link", name="New").click()
    page.get_by_label("Campaign file", exact=False).first.set_input_files(
        upload("car.yaml", text.encode())
    )
    if agent:
        policy = bundled_agents()[agent].read_bytes()
        page.locator("[name=policy]").set_input_files(upload("mine.safetensors", policy))
    page.locator("[name=others]").set_input_files([upload(f"{k}.py", v) for k, v in files.items()])
    page.locator("[name=name]").fill(name)
    page.get_by_role("button", name="Start").click()


def is_drawn(image):
    expect(image).to_have_js_property("complete", True)
    return image.evaluate("image => image.naturalWidth") > 0


def status(page):
    return page.locator("#figures .status")


def listed_ids(page):
    return list(map(int, page.locator("#rows tbody th").all_inner_texts()))


def test_without_campaigns_it_says_how_to_start_one_and_then_lists_it_by_itself(page, site):
    page.goto(site.address)
    expect(page.locator("#empty")).to_contain_text(
        f"policyfuzz {'submit' if site.stack else 'run'}"
    )

    submit(other := page.context.new_page(), site, NAME, f"{CAR}tests: 600")
    other.wait_for_load_state()
    assert other.locator("#message").all_inner_texts() == []
    expect(other.locator("h1")).to_have_text(site.name(NAME))
    row = page.locator("#campaigns tbody tr")
    expect(row).to_contain_text("finished")
    cells = row.locator("th, td").all_inner_texts()
    assert cells[:3] == [site.name(NAME), "mine.safetensors", "mountain-car"]
    assert (cells[5], cells[7]) == ("600", str(site.stored(NAME).summary.crashes))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("env: mountain-car\nvalidator: own.py:policy", "neither an uploaded file"),
        ("env: own.py:make", "never runs"),
        ("env: {name: CartPole-v1, arguments: {render_mode: x}}", "no text"),
        ("env: mountain-car\ntest: 5", "car.yaml: "),
    ],
)
def test_an_upload_is_refused_with_its_cause_and_none_of_its_code_runs(page, site, text, words):
    mark = site.folder / "ran"
    submit(page, site, "refused", text, own=f"open({str(mark)!r}, 'w')".encode())
    expect(page.locator("#message")).to_contain_text(words)
    assert "uploaded/files" not in page.locator("#message").inner_text()
    assert not mark.exists()
    assert not (site.folder / "campaigns" / "refused").exists()


def test_the_search_shows_its_plots_and_the_table_filters_sorts_and_turns_pages(page, site):
    tests = site.stored(NAME).tests().to_pylist()
    site.open(page, NAME)
    expect(page.locator("#finding")).to_contain_text("The agent fails")
    expect(page.locator("#verdicts")).to_contain_text("slow")
    expect(page.locator("#figures")).to_contain_text(re.compile(r"\d+tests since a new kind"))
    assert all(is_drawn(page.locator(f"#{name}")) for name in ("discovery", "margin", "map"))
    assert listed_ids(page) == [test["id"] for test in tests if test["outcome"] == "crash"][:20]

    page.get_by_label("Across").select_option("lag.by")
    page.get_by_role("button", name="Draw").click()
    expect(page.locator("#map")).to_have_attribute("src", re.compile("x=lag.by"))
    assert is_drawn(page.locator("#map"))

    page.get_by_label("Show").select_option("Breaks slow")
    page.get_by_label("With").select_option("lag.by")
    page.get_by_label("To", exact=True).fill("9")
    page.get_by_role("button", name="Filter").click()
    for order in ("ascending", "descending"):
        page.get_by_role("link", name=re.compile("^Steps")).click()
        expect(page.locator(f"[aria-sort={order}]")).to_have_text("Steps")
    due = [test for test in tests if "slow" in test["broken"] and test["input_lag.by"] <= 9]
    due = [test["id"] for test in sorted(due, key=lambda test: -test["steps"])]
    for link, first in (("Next", 20), ("Previous", 0)):
        page.get_by_role("link", name=link).click()
        expect(page.locator("#pager")).to_contain_text(re.compile(f"^\\s*{first + 1} to"))
        assert listed_ids(page) == due[first : first + 20]

    page.get_by_label("From").fill("fast")
    page.get_by_role("button", name="Filter").click()
    expect(page.locator("#filter-error")).to_contain_text("fast")


def test_a_failure_opens_by_keyboard_and_one_slider_moves_video_and_plot(page, site, cli):
    site.open(page, NAME)
    page.wait_for_load_state()
    test = listed_ids(page)[0]
    for _ in range(60):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.textContent") == str(test):
            break
    page.keyboard.press("Enter")
    expect(page.locator("#finding")).to_contain_text(re.compile("The agent (crashes|breaks slow)"))
    expect(page.locator("#inputs")).to_contain_text("lag.by")
    expect(page.locator("#player output")).to_contain_text("step")

    page.goto(page.url)
    slider, places = page.get_by_label("Time"), []
    for key in ("Home", "ArrowRight", "End"):
        slider.press(key)
        assert is_drawn(frame := page.locator(".frame"))
        step = page.locator("#player output").inner_text().split(",")[0].removeprefix("step ")
        assert frame.get_attribute("src").endswith(f"/{step}.jpg")
        places.append(page.locator(".cursor").bounding_box()["x"])
    plot = page.locator(".signals img").bounding_box()
    assert plot["x"] < places[0] < places[1] < places[2] < plot["x"] + plot["width"]
    slider.press("Home")
    page.get_by_role("button", name="Play").press("Enter")
    expect(slider).not_to_have_value("0")

    _, *command = shlex.split(page.locator("#command").inner_text())
    command[1] = command[1] if site.stack else site.folder / command[1]
    assert cli(*command, "--json").json["identical"] == 1


@pytest.mark.parametrize(
    ("tab", "file", "words"),
    [
        ("Failure modes", "triage/triage.json", "Mode 1"),
        ("Envelope", "signoff/envelope.json", "Tolerated"),
        ("Failure rate", "signoff/estimate.json", "of 200 random cases fail"),
    ],
)
def test_a_job_starts_from_its_tab_and_its_result_appears_there(page, site, tab, file, words):
    site.open(page, NAME)
    page.get_by_role("link", name=tab).click()
    expect(page.locator("#start-job")).to_contain_text("Start")
    if tab != "Failure modes":
        page.locator("[name=tests]").fill("200")
    page.locator("#start-job").click()
    expect(page.locator("#result, #job-error")).to_be_visible()
    assert words in page.locator("main").inner_text()
    assert all(map(is_drawn, page.locator("#result img").all()))
    assert (site.stored(NAME).path / file).is_file()


def test_the_report_and_an_export_are_downloaded(page, site):
    site.open(page, NAME)
    page.get_by_role("link", name="Set-up").click()
    expect(page.locator("main")).to_contain_text("What was not tested")
    page.get_by_text("Export").click()
    with page.expect_download() as saved:
        page.get_by_role("link", name="Crashes as CSV").click()
    ids = [int(row["id"]) for row in csv.DictReader(saved.value.path().read_text().splitlines())]
    assert ids == site.stored(NAME).tests(crashes=True)["id"].to_pylist()

    page.get_by_role("button", name="Make the report").click()
    with page.expect_download() as saved:
        page.get_by_role("link", name="Download the report").click()
    assert "Safe envelope" in saved.value.path().read_text()


def test_a_running_campaign_is_live_and_is_cancelled_and_resumed(page, site):
    def goes_on():
        expect(status(page)).to_have_text("running")
        before = page.locator("#discovery").get_attribute("src")
        expect(page.locator("#discovery")).not_to_have_attribute("src", before)

    submit(page, site, "endless", f"{CAR}tests: 1e9", agent="mountain-car-ppo")
    (typed := page.get_by_label("From")).fill("12")
    goes_on()
    expect(typed).to_be_focused()
    expect(typed).to_have_value("12")
    for is_last in (False, True):
        page.get_by_role("button", name="Cancel").click()
        expect(status(page)).to_have_text("interrupted: cancelled")
        expect(page.locator("#test-count")).to_have_text(
            f"{site.stored('endless').summary.tests:,}"
        )
        if not is_last:
            page.get_by_role("button", name="Resume").click()
            goes_on()


def test_a_job_is_listed_cancelled_and_resumed(page, site):
    site.open(page, "endless")
    page.get_by_role("link", name="Failure rate").click()
    page.locator("[name=tests]").fill("1e8")
    page.keyboard.press("Enter")
    expect(page.locator("#job-progress")).to_be_visible()
    page.goto(site.address)
    page.locator("#jobs tr", has_text=site.name("endless")).get_by_role("link").click()
    for button, state in (("Cancel", "cancelled"), ("Resume", "running"), ("Cancel", "cancelled")):
        page.get_by_role("button", name=button).click()
        expect(page.locator(".heading .status")).to_contain_text(state)


def test_two_checkpoints_stand_side_by_side_and_get_a_paired_test(page, site):
    site.open(page, NAME)
    page.locator("#compare").click()
    page.get_by_label("Second").select_option(site.name("endless"))
    page.get_by_role("button", name="Compare").click()
    crashes = [f"{site.stored(name).summary.crashes:,}" for name in (NAME, "endless")]
    expect(page.locator("#both-totals tbody tr").nth(5).locator("td")).to_have_text(
        ["Crashes", *crashes]
    )
    expect(page.locator("#both-tolerated")).to_contain_text("not measured")
    expect(page.locator("#cautions")).to_contain_text("differ in the number of tests")
    assert is_drawn(page.locator("#discovery"))
    page.get_by_role("button", name="Run the paired test").click()
    expect(page.locator("#result, #job-error")).to_be_visible()
    assert f"0 fixed, {crashes[0]} still failing" in page.locator("main").inner_text()


def test_no_page_is_wider_than_a_phone(page, site):
    page.set_viewport_size({"width": 360, "height": 700})
    site.open(page, NAME)
    links = page.locator(".top nav a, .tabs a, #rows tbody tr:first-child a")
    addresses = links.evaluate_all("links => links.map((link) => link.href)")
    assert len(addresses) == 9
    for address in addresses:
        page.goto(address)
        assert page.evaluate("document.documentElement.scrollWidth") == 360, address


def test_damage_is_a_message_on_the_page(page, site):
    (site.stored(NAME).path / "signoff" / "estimate.json").write_text("{")
    site.open(page, NAME)
    expect(page.locator("#cautions")).to_contain_text("estimate.json is missing or damaged")

    site.open(page, "endless")
    (site.stored("endless").path / "checkpoint.safetensors").write_text("torn")
    page.reload()
    expect(page.locator("#message")).to_contain_text("damaged")
    page.goto(site.address)
    expect(page.locator("#campaigns tr", has_text="damaged")).to_contain_text("endless")
    expect(page.get_by_role("link", name=site.name(NAME), exact=True)).to_be_visible()


def test_a_lost_server_is_a_message_that_goes_when_it_is_back(page, site):
    if not site.stack:
        pytest.skip("a folder has no server")
    page.goto(site.address)
    site.stack.kill("campaign")
    expect(page.locator("#trouble")).to_contain_text(site.stack.server)
    expect(page.locator("#campaigns")).to_be_visible()
    (opened_late := page.context.new_page()).goto(site.address)
    expect(opened_late.locator("#message")).to_contain_text(site.stack.server)
    site.stack.start("campaign")
    expect(page.locator("#trouble")).to_be_hidden()
    expect(opened_late.locator("#campaigns")).to_be_visible()
