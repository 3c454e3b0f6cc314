"""What needs Chromium: the pages' scripts, their layout, and what browsers let other sites do."""

import re
import shlex
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

import policyfuzz
from tests.dashboard.support import CAR, NAME, agent_bytes, dashboard_process
from tests.support.stack import Stack

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("store"), workers=1) as stack:
        (stack.folder / "car.yaml").write_text(CAR)
        with policyfuzz.Server(stack.server) as server:
            server.watch(server.submit(stack.folder / "car.yaml", name=NAME, tests=100).id)
        yield stack


@pytest.fixture(scope="module")
def address(stack):
    with dashboard_process(stack.folder, f"--server={stack.server}") as address:
        yield address


@pytest.fixture
def campaign_page(page, address):
    page.goto(f"{address}/campaign/{quote(NAME)}")
    return page


def is_drawn(image):
    expect(image).to_have_js_property("complete", True)
    return image.evaluate("image => image.naturalWidth") > 0


def choose_file(page, field, name, data):
    file = {"name": name, "mimeType": "application/octet-stream", "buffer": data}
    page.locator(f"[name={field}]").set_input_files(file)


def start_campaign(page, text):
    choose_file(page, "campaign", "car.yaml", text.encode())
    page.get_by_role("button", name="Start").click()


def test_an_empty_list_says_how_to_start_a_campaign_and_then_lists_it_by_itself(
    page, cli, tmp_path
):
    (tmp_path / "car.yaml").write_text(CAR)
    with dashboard_process(tmp_path) as address:
        page.goto(address)
        expect(page.locator("#empty")).to_contain_text("policyfuzz run")
        cli("run", "car.yaml", "--tests=10", "--out=first")
        expect(page.locator("#campaigns tbody tr")).to_contain_text("finished")


def test_a_refresh_shows_a_change_and_keeps_what_was_typed(campaign_page, stack):
    page = campaign_page
    assert all(is_drawn(page.locator(f"#{name}")) for name in ("discovery", "margin", "map"))
    page.clock.install()
    page.reload()
    (typed := page.get_by_label("From")).fill("12")
    (results := stack.folder / "campaigns" / NAME / "signoff").mkdir(exist_ok=True)
    (damaged := results / "estimate.json").write_text("{")
    try:
        page.clock.fast_forward("00:15")
        expect(page.locator("#cautions")).to_contain_text("estimate.json")
    finally:
        damaged.unlink()
    expect(typed).to_be_focused()
    expect(typed).to_have_value("12")


def test_the_forms_of_the_search_choose_the_maps_axes_and_filter_the_table(campaign_page):
    page = campaign_page
    page.get_by_label("Across").select_option("lag.by")
    page.get_by_role("button", name="Draw").click()
    expect(page.locator("#map")).to_have_attribute("src", re.compile("x=lag.by"))
    page.get_by_label("Show").select_option("All tests")
    page.get_by_label("To", exact=True).fill("2")
    page.get_by_role("button", name="Filter").click()
    expect(page.locator("#rows tbody th")).to_have_text(["0", "1", "2"])
    page.get_by_role("link", name=re.compile("^Test")).click()
    expect(page.locator("#rows tbody th")).to_have_text(["2", "1", "0"])
    expect(page.locator("#map")).to_have_attribute("src", re.compile("x=lag.by"))


def test_a_failure_opens_by_keyboard_and_one_slider_moves_video_and_plot(campaign_page, cli):
    page = campaign_page
    test = page.locator("#rows tbody th").first.inner_text()
    for _ in range(60):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.textContent") == test:
            break
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text(f"Test {test}")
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
    assert cli(*command, "--json").json["identical"] == 1


def test_a_refused_form_keeps_its_files_until_the_page_is_left(page, address):
    def refuse_form_with_policy():
        page.goto(f"{address}/new")
        choose_file(page, "policy", "mine.safetensors", agent_bytes("mountain-car-ppo"))
        start_campaign(page, f"{CAR}test: 5")
        expect(page.locator("#message")).to_contain_text("car.yaml: ")

    page.route("**/plot/**", lambda route: route.fulfill(body=""))
    refuse_form_with_policy()
    start_campaign(page, f"{CAR}tests: 5")
    expect(page.locator(".heading .note")).to_contain_text("mine.safetensors")

    refuse_form_with_policy()
    page.goto(f"{address}/health")
    page.go_back()
    start_campaign(page, f"{CAR}tests: 5")
    expect(page.locator("#message")).to_contain_text("mine.safetensors")
    page.get_by_role("checkbox").check()
    start_campaign(page, f"{CAR}tests: 5")
    expect(page.locator(".heading .note")).to_contain_text("mountain-car-dqn")


def test_no_page_is_wider_than_a_phone(campaign_page):
    page = campaign_page
    page.set_viewport_size({"width": 360, "height": 700})
    links = page.locator(".top nav a, .tabs a, #rows tbody tr:first-child a")
    addresses = links.evaluate_all("links => links.map((link) => link.href)")
    assert len(addresses) == 9
    for address in addresses:
        page.goto(address)
        assert page.evaluate("document.documentElement.scrollWidth") == 360, address


def test_another_site_can_neither_act_nor_start_a_replay(page, address, stack, tmp_path):
    def job_ids():
        with policyfuzz.Server(stack.server) as server:
            return [job.id for job in server.jobs()]

    name, before = quote(NAME), job_ids()
    (tmp_path / "index.html").write_text(
        f"<form method=post action='{address}/start/report/{name}'><button>Go</button></form>"
        f"<a href='{address}/test/99/{name}'>Look</a><img src='{address}/plot/margin/{name}'>"
    )
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        page.goto(f"{address}/new")
        page.goto(elsewhere := f"http://127.0.0.1:{other.server_port}")
        assert page.locator("img").evaluate("image => image.naturalWidth") == 0
        page.get_by_role("button").click()
        expect(page.locator("#message")).to_contain_text("not from this dashboard")
        page.goto(elsewhere)
        page.get_by_role("link").click()
        expect(page.locator("#start-replay")).to_be_visible()
        assert page.locator("[data-presses-itself]").count() == 0
        other.shutdown()
    assert job_ids() == before


def test_a_lost_server_is_a_message_that_goes_when_it_is_back(page, address, stack):
    page.goto(address)
    stack.kill("campaign")
    try:
        expect(page.locator("#trouble")).to_contain_text(stack.server)
        expect(page.locator("#campaigns")).to_be_visible()
        (opened_late := page.context.new_page()).goto(address)
        expect(opened_late.locator("#message")).to_contain_text(stack.server)
    finally:
        stack.restart("campaign")
    expect(page.locator("#trouble")).to_be_hidden()
    expect(opened_late.locator("#campaigns")).to_be_visible()
