"""The report, as headless Chromium draws it."""

import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from tests.report.runs import HOSTILE, Run
from tests.support.cli import autoscaler

TRACE = Path(__file__).parents[2] / "examples/trace.csv"
NO_NETWORK = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]
# Lists the labels of visible charts that are tiny, are cut off, or overlap another.
UNREADABLE_LABELS = """() => [
    ...document.querySelectorAll('svg[role]')
].filter(svg => svg.checkVisibility()).flatMap(svg => {
    const frame = svg.getBoundingClientRect();
    const labels = [...svg.querySelectorAll('text')].map(text => [text.textContent, text.getBoundingClientRect()]);
    const overlap = (a, b) => a.left < b.right && b.left < a.right && a.top + 2 < b.bottom && b.top + 2 < a.bottom;
    return labels.filter(([, box], index) =>
        box.height < 10 || box.left < frame.left || box.right > frame.right ||
        labels.slice(0, index).some(([, other]) => overlap(box, other))
    ).map(([text]) => text);
})"""


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "chromium is not on the PATH; `make need-chromium` fetches it"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", *NO_NETWORK])
        yield browser
        browser.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens the page that a command writes, and checks that it makes no request and logs nothing to the console."""
    report, requests, console_messages = tmp_path / "report.html", [], []

    def show(*command, width=1100, **options):
        result = autoscaler(*command, "--output" if command[0] == "report" else "--report", report)
        assert result.returncode == 0, result.stderr
        page = browser.new_page(viewport={"width": width, "height": 800}, **options)
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: console_messages.append(message.text))
        page.goto(report.as_uri())
        return page

    yield show
    for context in browser.contexts:
        context.close()
    assert (requests, console_messages) == ([report.as_uri()], [])


def style(locator, name):
    return locator.evaluate("(element, name) => getComputedStyle(element)[name]", name)


def brightness(colour):
    return sum(map(int, colour.removeprefix("rgb(").removesuffix(")").split(","))) / 3


@pytest.mark.parametrize(("width", "scheme"), [(1100, "light"), (380, "dark")])
def test_a_replay_is_readable(show, width, scheme):
    page = show("simulate", TRACE, "--startup", "30s", width=width, color_scheme=scheme)
    assert page.locator("svg[role]:visible").count() == 6
    assert page.evaluate(UNREADABLE_LABELS) == []
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator(".suggestions td").last.bounding_box()["width"] > 250
    ink, card = (brightness(style(page.locator("section").first, name)) for name in ("color", "backgroundColor"))
    assert (card - ink if scheme == "light" else ink - card) > 150


def test_each_ending_has_a_colour_of_its_own_which_the_legend_shares(show, tmp_path):
    run = Run(1)
    for cause in ("preempted", "unhealthy", "out_of_memory", "crashed", "stopped", "completed"):
        run.attempt(0, 512, cause, 100)
    page = show("report", run.start(0).save(tmp_path / "events.jsonl"))
    bars, keys = page.locator(".lanes rect").all(), page.locator(".legend").nth(1).locator("rect").all()
    assert len({style(bar, "fill") for bar in bars}) == 7
    assert {style(bar, "fill") for bar in bars} == {style(key, "fill") for key in keys}


def test_hostile_names_and_diagnostics_stay_text(show, tmp_path):
    run = Run(1, profile=HOSTILE).start(0).at(5).end(0, "crashed", 100, message=HOSTILE, node=HOSTILE)
    run.add("notice", message="x" * 100_000)
    page = show("report", run.save(tmp_path / "<img src=x>.jsonl"))
    assert page.locator("script, img, [onerror]").count() == 0
    assert page.title() == "<img src=x> · autoscaler report"
    assert page.locator("h2", has_text="Profile ").inner_text() == f"Profile {HOSTILE}"
    assert page.locator(".problems td").nth(1).inner_text() == HOSTILE
    assert page.locator(".lanes title").text_content().count(HOSTILE) == 2
    assert page.evaluate("[...document.querySelectorAll('html, section')].every(e => e.scrollWidth <= e.clientWidth)")


def test_ten_thousand_workers_fit_in_three_screens_and_each_has_its_lane(show, tmp_path):
    run = Run(10_000)
    for index in range(10_000):
        run.at(index / 100).start(index)
    run.at(200).end(7777, "out_of_memory", 512).at(210).start(7777, 1024)
    for index in range(10_000):
        run.at(300 + index / 10).end(index, "completed", 100 + index % 400)
    page = show("report", run.save(tmp_path / "events.jsonl"))
    assert (tmp_path / "report.html").stat().st_size < 1_000_000
    assert page.evaluate("document.documentElement.scrollHeight") < 3 * 800
    assert page.locator(".lanes text", has_text="etl-7777").first.is_visible()
    assert page.locator("details .lanes text", has_text="etl-").count() == 10_000
    last = page.locator("details .lanes text", has_text="etl-9999")
    assert not last.is_visible()
    page.get_by_text("etl-9750 to etl-9999").click()
    assert last.is_visible()
    assert page.evaluate(UNREADABLE_LABELS) == []
