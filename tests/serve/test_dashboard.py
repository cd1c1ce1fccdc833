"""The page, in Chromium."""

import re
import shutil
from urllib.parse import parse_qs, urlsplit

import numpy as np
import polars as pl
import pytest
from playwright.sync_api import expect, sync_playwright

from r2stream import Monitor
from tests.support.command import Running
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


@pytest.fixture
def page(browser):
    opened, errors, hosts = browser.new_page(viewport={"width": 1280, "height": 900}), [], set()
    opened.on("pageerror", lambda error: errors.append(error))
    opened.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
    yield opened
    opened.close()
    assert (errors, hosts) == ([], {"127.0.0.1"})


def view_of(page):
    return parse_qs(urlsplit(page.url).query)


def test_the_slice_and_the_largest_errors_features_show_as_text(page, state):
    with Monitor("ts", "1h", state=state, explain_by="*") as monitor:
        monitor.update(deliveries(600, shift=6 * BIKE).with_columns(note=pl.lit("<b>x</b>")))
    with served(state) as client:
        page.goto(str(client.base_url))
        expect(page.locator("#sentence")).to_contain_text("vehicle=bike, where predictions run")
        expect(page.locator("#worst")).to_contain_text("note=<b>x</b>")
        assert page.evaluate("document.documentElement.scrollWidth") <= 1280


def test_filter_compare_and_zoom_are_kept_in_the_url(page, state):
    with served(fill(state, recent_rows())) as client:
        page.goto(str(client.base_url))
        expect(page.locator("#sentence")).to_contain_text("city=Lisbon, where predictions run")
        expect(page.locator("#segment-table td.name").first).to_have_text("Lisbon")
        for city in ("Lisbon", "Berlin"):
            page.get_by_label(f"Compare city={city}").check()
            expect(page.locator("#chips")).to_contain_text(city)
        page.locator("#window").select_option("15m")
        expect(page.locator("#chart-note")).to_contain_text("the 15m up to it")
        box = page.locator("#chart").bounding_box()
        page.mouse.move(box["x"] + 200, box["y"] + 100)
        page.mouse.down()
        page.mouse.move(box["x"] + 700, box["y"] + 100, steps=5)
        page.mouse.up()
        expect(page.locator("#chips")).to_contain_text("zoomed")
        assert view_of(page).keys() == {"compare", "window", "since", "until"}
        page.reload()
        expect(page.locator("#chips button")).to_have_count(3)
        expect(page.locator("#window")).to_have_value("15m")
        page.locator("#segment-table button", has_text="Berlin").click()
        expect(page.locator("#segment-table td.name")).to_have_count(1)


def test_users_text_stays_text_and_a_wild_window_does_not_flatten_the_chart(page, state):
    rows = recent_rows(bias=0)
    rows["y_pred"][len(rows["ts"]) // 2] = 1e4
    fill(state, {name: np.delete(column, range(3000, 6000)) for name, column in rows.items()})
    fill(state, {"ts": ["never"], "city": [HOSTILE], "y_true": [1], "y_pred": [1]})
    with served(state) as client:
        page.set_viewport_size({"width": 380, "height": 800})
        page.emulate_media(color_scheme="dark")
        page.goto(f"{client.base_url}?last=all")
        page.get_by_label(re.compile("Compare city=<img")).check()
        expect(page.locator("#chips")).to_contain_text("<img src=x")
        expect(page.locator("#rejects pre")).to_contain_text("onerror")
        page.goto(f"{client.base_url}?last=all")
        expect(page.locator("#chart .point").first).to_be_attached()
        assert page.locator("img").count() == 0
        assert page.evaluate("window.hacked") is None
        assert page.evaluate("document.documentElement.dataset.theme") == "dark"
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
        chart = page.evaluate(
            "(({layout, data}) => [layout.yaxis.range, data[3].text])(document.getElementById('chart'))"
        )
    assert np.min(chart[0]) > -1.5
    assert any(re.search(r"R² −\d{3}|R² −\d\.\d+e", text) for text in chart[1])
    assert any("undefined: no rows" in text for text in chart[1])


def test_locked_empty_live_and_disconnected(page, state):
    with Monitor("ts", "5m", "1m", "city", state) as monitor:
        monitor.query()
        with served(state, token="sesame") as client:
            page.goto(str(client.base_url))
            page.locator("#token").fill("sesame")
            page.get_by_role("button", name="Open").click()
            expect(page.locator("#empty")).to_be_visible()
            monitor.update(recent_rows(20))
            expect(page.locator("#chart")).to_be_visible()
        expect(page.locator("#status")).to_have_text("disconnected")


@pytest.mark.slow
def test_the_demo_shows_an_alert_its_segment_and_its_cause(page):
    with Running("demo", "--serve", "0") as demo:
        page.goto(demo.url())
        expect(page.locator("#firing")).to_contain_text(
            "r2<0.8 for model=champion, city=Lisbon", timeout=60_000
        )
        expect(page.locator("#sentence")).to_contain_text(re.compile(r"city=Lisbon.* too low \(bias\)"))
        expect(page.locator("#status")).to_have_text("live")
        demo.terminate()
