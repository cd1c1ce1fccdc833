"""The page, in Chromium."""

import json
import re
import shutil
from contextlib import contextmanager
from urllib.parse import parse_qs, urlsplit

import numpy as np
import polars as pl
import pytest
from playwright.sync_api import expect, sync_playwright

from r2stream import Monitor
from tests.simulation.streams import Run, Stream
from tests.support.command import Running, r2stream
from tests.support.deliveries import BIKE, deliveries
from tests.support.needs import need
from tests.support.served import HOSTILE, fill, recent_rows, served

FLAGS = ["gpu", "quic", "background-networking", "component-update", "sync"]
expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        path = need(shutil.which("chromium"), "Chromium")
        yield playwright.chromium.launch(executable_path=path, args=[f"--disable-{flag}" for flag in FLAGS])


@contextmanager
def opened(browser, hosts=("127.0.0.1",), **options):
    page, errors, asked = browser.new_page(**options), [], set()
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: "Content Security" in message.text and errors.append(message.text))
    page.on("request", lambda request: asked.add(urlsplit(request.url).hostname))
    yield page
    page.close()
    assert (errors, asked - {None}) == ([], set(hosts))


@pytest.fixture
def page(browser):
    with opened(browser, viewport={"width": 1280, "height": 900}, timezone_id="Asia/Tokyo") as own:
        yield own


@pytest.fixture
def phone(browser):
    size = {"width": 380, "height": 800}
    with opened(browser, viewport=size, has_touch=True, is_mobile=True, color_scheme="dark") as own:
        yield own


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


def middle_of(page, selector):
    page.locator(selector).scroll_into_view_if_needed()
    box = page.locator(selector).bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def view_of(page):
    return parse_qs(urlsplit(page.url).query)


def test_the_slice_and_the_largest_errors_features_show_as_text(page, state):
    with Monitor("ts", "1h", state=state, explain_by="*") as monitor:
        monitor.update(deliveries(600, shift=6 * BIKE).with_columns(note=pl.lit("<b>x</b>")))
    with served(state) as client:
        page.goto(str(client.base_url))
        expect(page.locator("#sentence")).to_contain_text("vehicle=bike, where predictions run")
        expect(page.locator("#slices .slice")).to_have_text("vehicle=bike")
        expect(page.locator("#worst")).to_contain_text("note=<b>x</b>")
        expect(page.locator("#predicted .point").first).to_be_attached()
        expect(page.locator("#errors .bars")).to_have_count(2)
        assert fits(page)


def test_filter_compare_and_zoom_are_kept_in_the_url(page, state):
    with served(fill(state, recent_rows())) as client:
        page.goto(str(client.base_url))
        expect(page.locator("#sentence")).to_contain_text("city=Lisbon, where predictions run")
        expect(page.locator("#segment-table td.name").first).to_have_text("Lisbon")
        for city in ("Lisbon", "Berlin"):
            page.get_by_label(f"Compare city={city}").check()
            expect(page.locator("#chips")).to_contain_text(city)
        expect(page.locator("#ranking")).to_contain_text("city=Berlin has the best")
        page.locator("#window").select_option("15m")
        expect(page.locator("#chart-note")).to_contain_text("the 15m up to it")
        x, y = middle_of(page, "#chart")
        page.mouse.move(x - 300, y)
        page.mouse.down()
        page.mouse.move(x + 200, y, steps=5)
        page.mouse.up()
        expect(page.locator("#chips")).to_contain_text("zoomed")
        assert view_of(page).keys() == {"compare", "window", "since", "until"}
        page.reload()
        expect(page.locator("#chips button")).to_have_count(3)
        expect(page.locator("#window")).to_have_value("15m")
        page.locator("#segment-table button", has_text="Berlin").click()
        expect(page.locator("#segment-table td.name")).to_have_count(1)


def test_a_point_has_its_dates_in_the_chosen_zone_and_a_click_explains_it(page, state):
    with Monitor("ts", "5m", "1m", "city", state, time_format="s", timezone="America/New_York") as monitor:
        monitor.update(recent_rows())
    with served(state) as client:
        page.goto(str(client.base_url))
        expect(page.locator("#periods")).to_contain_text(re.compile("E[SD]T"))
        page.locator("#zone").select_option("Asia/Tokyo")
        page.locator("#figure").select_option("mae")
        expect(page.locator("#tiles")).to_contain_text("MAE")
        page.mouse.move(*middle_of(page, "#chart"))
        tooltip = page.locator("#chart .hoverlayer")
        expect(tooltip).to_contain_text(re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d to .* JST"))
        dates, value = re.search(r"(\d{4}-.*JST)MAE ([\d.]+?)1,500 rows", tooltip.text_content()).groups()
        page.mouse.click(*middle_of(page, "#chart"))
        expect(page.locator("#periods")).to_contain_text(f"Of {dates}")
        expect(page.locator("#tiles .value")).to_have_text(value)
        page.locator("#to-now").click()
        expect(page.locator("#score-title")).to_contain_text("The newest window")  # Its age may follow.


def test_filters_add_up_and_segments_are_searched_sorted_and_paged(page, state):
    rows = pl.DataFrame(recent_rows(20)).with_columns(
        model=pl.format("m{}", pl.int_range(pl.len()) % 2),
        store=pl.format("s{}", pl.int_range(pl.len()) // 2 % 30),
    )
    with Monitor("ts", "5m", "1m", ["model", "store"], state, time_format="s") as monitor:
        monitor.update(rows)
    with served(state) as client:
        page.goto(str(client.base_url))
        page.locator("#later").click()
        expect(page.locator("#segment-count")).to_have_text("16 to 30 of 60")
        page.locator("#segment-table th button", has_text="Segment").click()
        expect(page.locator("#segment-table td.name").first).to_have_text("m0 · s0")
        page.locator("#group").select_option("store")
        page.locator("#search").fill("s17")
        expect(page.locator("#segment-table td.name")).to_have_text(["s17"])
        page.locator("#segment-table td.name button").click()
        expect(page.locator("#segment-count")).to_have_text("1 to 2 of 2")
        page.locator("#group").select_option("model")
        page.get_by_role("button", name="m1", exact=True).click()
        expect(page.locator("#chips button")).to_have_count(2)
        assert json.loads(view_of(page)["filter"][0]) == {"store": "s17", "model": "m1"}


def test_every_alert_is_reachable_and_opens_its_own_window(page):
    stream = Stream(0, 60, 1200, [f"c{number}" for number in range(12)])
    stream.break_where(stream.hour >= 26)
    run = Run(stream).until()
    with served(run.state) as client:
        page.goto(f"{client.base_url}?last=6h&window=6h")
        banners = page.locator("#firing .alert", has_text="r2<0.8").filter(visible=True)
        expect(banners.first).to_contain_text("at firing")
        page.locator("#firing summary").click()
        expect(banners).to_have_count(12)
        title = banners.last.locator("b").text_content()
        banners.last.click()
        (told,) = [each.event["explanation"] for each in run.fired() if each.event["title"] == title]
        expect(page.locator("#periods")).to_contain_text(
            f"Of {told['period']['start'][:16].replace('T', ' ')}"
        )
        expect(page.locator("#sentence")).to_contain_text(f"R² fell from {told['reference']['r2']:.3f}")
        expect(page.locator("#score-title")).to_have_text("A chosen window")


def test_users_text_stays_text_and_a_wild_window_does_not_flatten_the_chart(phone, state):
    rows = recent_rows(bias=0)
    rows["y_pred"][len(rows["ts"]) // 2] = 1e4
    fill(state, {name: np.delete(column, range(3000, 6000)) for name, column in rows.items()})
    fill(state, {"ts": ["never"], "city": [HOSTILE], "y_true": [1], "y_pred": [1]})
    with served(state) as client:
        phone.goto(f"{client.base_url}?last=all")
        for city in ("<img", "Berlin"):
            phone.get_by_label(re.compile(f"Compare city={city}")).check()
            expect(phone.locator("#chips")).to_contain_text(city)
        expect(phone.locator("#rejects pre")).to_contain_text("onerror")
        assert phone.locator("img").count() == 0 and phone.evaluate("window.hacked") is None
        phone.goto(f"{client.base_url}?last=all")
        expect(phone.locator("#chart .point").first).to_be_attached()
        assert phone.evaluate("document.documentElement.dataset.theme") == "dark" and fits(phone)
        span, tooltips = phone.evaluate("[chart.layout.yaxis.range, chart.data[4].text]")
    assert min(span) > -1.5
    assert any(re.search(r"R² −\d{3}|R² −\d\.\d+e", text) for text in tooltips)
    assert any("undefined: no rows" in text for text in tooltips)


def test_on_a_phone_a_swipe_scrolls_and_long_names_leave_room(phone, state):
    rows = recent_rows(30)
    with served(fill(state, rows | {"city": np.char.add(rows["city"], "x" * 370)})) as client:
        phone.goto(str(client.base_url))
        expect(phone.locator("#chart .point").first).to_be_attached()
        (x, y), before = middle_of(phone, "#chart"), phone.evaluate("scrollY")
        touch = phone.context.new_cdp_session(phone)
        for step, kind in enumerate(["touchStart", *["touchMove"] * 8, "touchEnd"]):
            points = [{"x": x + 4 * step, "y": y - 25 * step}] * (kind != "touchEnd")
            touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        phone.wait_for_function("before => scrollY > before + 50", arg=before)
        assert fits(phone) and not view_of(phone)
        for cell in phone.locator("#segment-table td, #worst td").filter(visible=True).all():
            assert sum(map(cell.bounding_box().get, ("x", "width"))) <= 380
        for control in phone.locator("button, select, .tick label").filter(visible=True).all():
            assert control.bounding_box()["height"] >= 44


def test_locked_empty_live_and_disconnected(page, state):
    with Monitor("ts", "5m", "1m", "city", state) as monitor:
        monitor.query()
        with served(state, token="sesame") as client:
            page.goto(str(client.base_url))
            for token, outcome in (("“sesame”", "#refused"), ("sesame", "#empty")):
                page.locator("#token").fill(token)
                page.get_by_role("button", name="Open").click()
                expect(page.locator(outcome)).to_be_visible()
            monitor.update(recent_rows(20))
            expect(page.locator("#chart")).to_be_visible()
        expect(page.locator("#status")).to_have_text("disconnected")
        expect(page.locator("#trouble")).to_contain_text("What is shown is")


def test_the_overview_is_worst_first_and_leads_to_each_monitor(page, tmp_path):
    old = recent_rows(bias=0)
    states = {"calm": recent_rows(bias=0), "old": old | {"ts": old["ts"] - 7200}, "broken": recent_rows()}
    paths = [fill(tmp_path / f"{name}.db", rows) for name, rows in states.items()]
    with served([*paths, tmp_path / "lost.db"]) as client:
        page.goto(str(client.base_url))
        expect(page.locator("#monitor-table b")).to_have_text(["lost", "old", "broken", "calm"])
        expect(page.locator("#monitor-table .pill")).to_have_text(["failed", "stale", "fell", "ok"])
        page.get_by_role("link", name="old").first.click()
        expect(page.locator("#problems")).to_contain_text("is 2 h old")
        expect(page.locator("#chart")).to_contain_text("no rows for 2 h")
        page.go_back()
        page.get_by_role("link", name="lost").click()
        expect(page.locator("#problems")).to_contain_text("there is no state file")
        expect(page.locator("#score")).to_be_hidden()
        page.goto(f"{client.base_url}?monitor=calm&window=90s")
        page.get_by_role("link", name="Start again").click()
        expect(page.locator("#name")).to_have_text("calm")


def test_a_report_needs_no_server_and_holds_no_record(browser, state, tmp_path):
    rows = deliveries(600, shift=6 * BIKE).with_columns(
        email=pl.format("user{}@example.com", pl.int_range(pl.len())), city=pl.lit("</script><!--" + HOSTILE)
    )
    with Monitor("ts", "1h", by="city", state=state, explain_by="*", name="<b>eta</b>") as monitor:
        monitor.update(rows)
        monitor.update(rows[:1].with_columns(y_true=pl.lit("secret-record")))
    r2stream("report", state, "--out", report := tmp_path / "eta.html")
    assert not re.search(r"user\d+@example|secret-record", report.read_text())
    with opened(browser, hosts=(), offline=True) as page:
        page.goto(report.as_uri())
        expect(page.locator("#name")).to_have_text("<b>eta</b>")
        expect(page.locator("#sentence")).to_contain_text("vehicle=bike")
        for chart in ("chart", "predicted", "errors"):
            expect(page.locator(f"#{chart} .point").first).to_be_attached()
        expect(page.locator("button, select, input").filter(visible=True)).to_have_count(0)
        assert page.evaluate("window.hacked") is None
    assert ".html" in r2stream("report", state, "--out", state, status=2).stderr
    assert (
        "no scored rows" in r2stream("report", state, "--out", report, "--where", "city=x", status=2).stderr
    )


@pytest.mark.slow
def test_the_demo_shows_a_slice_a_segment_and_a_winner(page):
    with Running("demo", "--serve", "0") as demo:
        page.goto(url := demo.url())
        expect(page.locator("#status")).to_have_text("2 of 4 need a look", timeout=60_000)
        page.goto(f"{url}?monitor=price")
        expect(page.locator("#firing")).to_contain_text("r2<0.8 for model=champion, city=Lisbon")
        expect(page.locator("#sentence")).to_contain_text(re.compile(r"city=Lisbon.* too low \(bias\)"))
        page.goto(f"{url}?monitor=eta")
        expect(page.locator("#slices")).to_contain_text("vehicle=bike")
        page.goto(f"{url}?monitor=demand")
        expect(page.locator("#verdict-list")).to_contain_text("challenger is better than champion")
        expect(page.locator("#status")).to_have_text("live")
        demo.terminate()
