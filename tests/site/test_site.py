"""The built site in headless Chromium, served locally with every other request blocked."""

import functools
import http.server
import re
import shutil
import threading
from urllib.parse import unquote, urldefrag

import pytest

from kernelbook.puzzles import SETS
from tests.helpers import ROOT

sync_api = pytest.importorskip("playwright.sync_api")
expect = sync_api.expect

SITE = ROOT / "_build" / "html"
PAGES = sorted(
    str(path.relative_to(ROOT).with_suffix(".html"))
    for pattern in ("book/*.*", "book/[!.]*/*.*", "docs/*.*")
    for path in ROOT.glob(pattern)
    if path.suffix in (".md", ".ipynb")
)
CHAPTERS = [name for name in PAGES if re.match(r"book/\d", name)]
PHONE, DESKTOP = {"width": 360, "height": 640}, {"width": 1280, "height": 720}
# Blocking requests with a Playwright route would switch off the browser's cache.
OFFLINE = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
READ_FIGURES = """figures => figures.map((svg) => ({
  label: svg.getAttribute("aria-label"),
  height: svg.getBoundingClientRect().height,
  parts: svg.querySelectorAll("*").length,
}))"""
# Each is given every element of a kind, and returns the start of the text of those at fault.
SMALL_TEXT = """all => all.filter((text) => {
  const { a, b } = text.getScreenCTM();
  return parseFloat(getComputedStyle(text).fontSize) * Math.hypot(a, b) < 11;
}).map((text) => text.textContent)"""
CUT_OFF = """all => all.filter((block) => block.scrollWidth > block.clientWidth + 1)
  .map((block) => block.textContent.slice(0, 80))"""
TOUCHING_ITS_BORDER = """all => all.filter((figure) =>
  figure.querySelector(".verdict").getBoundingClientRect().x - figure.getBoundingClientRect().x < 6
).map((figure) => figure.className)"""
# From the button that steps it, or else its last slider, to its picture and its words.
TALLER_THAN_THE_SCREEN = """all => all.filter((figure) => {
  const visible = (selector) => [...figure.querySelectorAll(selector)]
    .filter((part) => part.checkVisibility()).map((part) => part.getBoundingClientRect());
  const control = visible("[data-by]").at(-1) ?? visible("input").at(-1) ?? visible("button")[0];
  const results = visible(":scope > svg, .kb-tensors, .kb-pane, .verdict");
  const header = document.querySelector(".bd-header-article").offsetHeight;
  return Math.max(...results.map(({ bottom }) => bottom)) - control.top > innerHeight - header;
}).map((figure) => figure.textContent.slice(0, 120))"""
READ_SLIDERS = """all => all.map((input) => [input.value, input.nextElementSibling.textContent])"""
pytestmark = pytest.mark.skipif(not SITE.exists(), reason="run `make test-site`")


class _QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass


@pytest.fixture(scope="module")
def address():
    handler = functools.partial(_QuietHandler, directory=SITE)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "these tests need chromium on the PATH"
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture(scope="module")
def tab(browser, address):
    """One for all the tests, so that the theme and MathJax are fetched and compiled once."""
    with browser.new_page(base_url=address) as tab:
        yield tab


@pytest.fixture
def page(tab, address):
    """A page that fails the test if it logs an error or asks for anything outside the site."""
    problems = []

    def check_request(request):
        if not request.url.startswith((address, "data:", "blob:")):
            problems.append(f"outside request: {request.url}")

    def check_response(response):
        if response.status >= 400:
            problems.append(f"{response.status} {response.url}")

    listeners = {
        "pageerror": lambda error: problems.append(str(error)),
        "console": lambda message: message.type == "error" and problems.append(message.text),
        "request": check_request,
        "response": check_response,
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.set_viewport_size(DESKTOP)
    yield tab
    tab.evaluate("localStorage.clear(), sessionStorage.clear()")
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    tab.goto("about:blank")  # so that nothing left running can fail the next test
    assert problems == []


def _chapter(number):
    return next(path for path in CHAPTERS if f"/{number:02}-" in path)


@functools.cache
def _anchors(path):
    return set(re.findall(r'\sid="([^"]+)"', path.read_text()))


def _check_on_a_phone(page):
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    assert page.locator(".kb-figure > svg:visible").locator("text").evaluate_all(SMALL_TEXT) == []
    explorers = page.locator(".kb-interactive")
    assert explorers.evaluate_all(TOUCHING_ITS_BORDER) == []
    assert explorers.evaluate_all(TALLER_THAN_THE_SCREEN) == []


def _check_code(page):
    page.set_viewport_size(DESKTOP)
    assert page.locator("article pre, .kb-line").evaluate_all(CUT_OFF) == []
    assert page.locator("article pre", has_text="# @title").count() == 0


def _check_links(page, address):
    for link in page.eval_on_selector_all("a[href]", "links => links.map(a => a.href)"):
        if link.startswith(address):
            path, anchor = map(unquote, urldefrag(link.removeprefix(address)))
            assert (SITE / path).exists(), link
            assert not anchor or anchor in _anchors(SITE / path), link


def _check_maths(page):
    page.locator("article details").evaluate_all("all => all.forEach(e => e.open = true)")
    maths = page.locator("article .math")
    expect(page.locator("article .math mjx-container > svg")).to_have_count(maths.count())
    assert page.locator("[data-mjx-error]").count() == 0


def _prose(page):
    """The page's text. This takes its code away."""
    page.locator("article pre, article code").evaluate_all("all => all.forEach(e => e.remove())")
    return page.locator("article").inner_text()


def test_every_page_in_the_menu_is_tested(page):
    page.goto("book/welcome.html")
    links = page.locator("nav.bd-links a").evaluate_all("links => links.map(a => a.pathname)")
    assert {link.removeprefix("/") for link in links} == set(PAGES)


@pytest.mark.parametrize("name", [name for name in PAGES if name not in CHAPTERS])
def test_a_page_fits_a_phone_and_has_its_links_and_maths(page, address, name):
    page.set_viewport_size(PHONE)
    page.goto(name, wait_until="networkidle")
    _check_maths(page)
    _check_on_a_phone(page)
    _check_links(page, address)
    _check_code(page)
    assert not {"$", "`"} & set(_prose(page))


@pytest.mark.parametrize("name", ["genindex.html", "py-modindex.html", "book/source/rope.html"])
def test_a_generated_page_fits_a_phone(page, name):
    page.set_viewport_size(PHONE)
    page.goto(name)
    _check_on_a_phone(page)


@pytest.mark.parametrize("name", ["docs/ops.html", "book/appendices/cheat-sheet.html"])
def test_a_table_of_two_columns_fits_a_phone(page, name):
    page.set_viewport_size(PHONE)
    page.goto(name)
    holders = page.locator(".pst-scrollable-table-container:has(th:nth-child(2):last-child)")
    assert holders.count() > 0
    assert holders.evaluate_all(CUT_OFF) == []


@pytest.mark.parametrize("chapter", CHAPTERS)
def test_a_chapter_fits_a_phone_and_has_its_links_maths_and_figures(page, address, chapter):
    page.set_viewport_size(PHONE)
    page.goto(chapter, wait_until="networkidle")
    _check_maths(page)
    assert page.locator("article .math").count() > 0
    _check_on_a_phone(page)
    _check_links(page, address)

    _check_code(page)
    figures = page.locator("figure.kb-figure > svg:visible").evaluate_all(READ_FIGURES)
    assert len(figures) >= 3
    for figure in figures:
        assert len(figure["label"]) > 20
        assert figure["height"] > 40, figure
        assert figure["parts"] > 5, figure
    assert "$" not in _prose(page)


@pytest.mark.parametrize("width", [1024, 1280, 1920])
def test_a_line_of_100_columns_is_not_broken(page, width):
    page.set_viewport_size({"width": width, "height": 720})
    page.goto(_chapter(2))
    heights = page.locator("article .cell_input pre:visible").first.evaluate(
        """(block) => ["x", "x ".repeat(49) + "xx"].map((line) => {
          block.textContent = line;
          return block.scrollWidth <= block.clientWidth && block.offsetHeight;
        })"""
    )
    assert heights[0] == heights[1]


def test_the_first_screen_has_a_kernel_its_picture_and_its_result(page):
    page.goto("book/welcome.html")
    expect(page.locator("article pre", has_text="@triton.jit").first).to_be_in_viewport(ratio=1)
    drawings = page.locator(".kb-figure > svg:visible")
    for drawing in (drawings.nth(0), drawings.nth(1)):
        expect(drawing).to_be_in_viewport(ratio=0.9)
    assert "time (µs)" in drawings.nth(1).get_attribute("aria-label")


def test_the_front_pages_chart_can_be_read_in_the_dark(page):
    page.goto("book/welcome.html")
    label = page.locator("figure.kb-figure text:visible", has_text="ours")
    inks = []
    for theme in ("light", "dark"):
        page.evaluate("theme => document.documentElement.dataset.theme = theme", theme)
        colour = label.evaluate("label => getComputedStyle(label).fill")
        inks.append(max(map(int, re.findall(r"\d+", colour))))
    assert inks[0] < 80
    assert inks[1] > 180


@pytest.mark.parametrize("title", SETS)
def test_each_puzzle_has_its_picture_and_a_folded_solution(page, title):
    page.goto(f"book/puzzles/{title.lower().replace(' ', '-')}.html", wait_until="networkidle")
    for puzzle in SETS[title]:
        section = page.locator(f"section#{puzzle.name}")
        assert section.locator(".kb-tensors [data-state=load]").count() > 0
        expect(section.locator("details", has_text="Solution").locator("pre")).to_be_hidden()


def test_the_menu_opens_on_a_phone_and_leads_to_a_chapter(page):
    page.set_viewport_size(PHONE)
    page.goto("book/welcome.html")
    page.locator("button.primary-toggle:visible").click()
    page.locator("dialog[open]").get_by_role("link", name="7. Norms").click()
    expect(page.locator("article h1")).to_contain_text("Norms")


def test_the_contents_close_on_a_phone_and_show_the_chosen_section(page):
    page.set_viewport_size(PHONE)
    page.goto(_chapter(2), wait_until="networkidle")
    page.locator("button.secondary-toggle:visible").click()
    link = page.locator("dialog[open] .toc-h2 > a").nth(3)
    section = link.get_attribute("href")
    link.click()
    expect(page.locator("dialog[open]")).to_have_count(0)
    expect(page.locator(f"section{section} > h2")).to_be_in_viewport()


@pytest.mark.parametrize("chapter", [1, 4, 9])
def test_after_back_the_sliders_agree_with_their_numbers(page, chapter):
    page.goto(_chapter(chapter))
    sliders = page.locator(".kb-interactive input:visible")
    opened = sliders.evaluate_all(READ_SLIDERS)
    for slider in sliders.all():
        slider.press("End")
    moved = sliders.evaluate_all(READ_SLIDERS)
    assert moved != opened
    page.goto("book/running.html")
    page.go_back(wait_until="networkidle")
    assert sliders.evaluate_all(READ_SLIDERS) in (opened, moved)


def test_the_roofline_explorer_responds(page):
    page.goto(_chapter(1))
    explorer = page.locator(".kb-roofline")
    expect(explorer.locator(".verdict")).to_contain_text("memory-bound")
    before = float(explorer.locator(".chosen").get_attribute("cx"))
    explorer.locator("[name=rows]").press("End")
    expect(explorer.locator(".verdict")).to_contain_text("compute-bound")
    assert float(explorer.locator(".chosen").get_attribute("cx")) > before


def test_the_config_panel_responds(page):
    page.goto(_chapter(2))
    panel = page.locator(".kb-configs")
    expect(panel.locator(".verdict")).to_contain_text("8 elements for each thread")
    panel.locator("[name=block]").press("ArrowRight")
    expect(panel.locator(".verdict")).to_contain_text("16 elements for each thread")
    panel.locator("[data-column='0'][data-row='5']").click()
    expect(panel.locator(".verdict")).to_contain_text("More threads than elements")


@pytest.mark.parametrize(
    ("chapter", "figure", "control", "keys", "before", "after"),
    [
        (4, ".kb-l2", "[name=band]", ["ArrowRight"] * 3, "504", "192"),
        (4, ".kb-tilings", "[value=fastest]", ["Enter"], "ranks", "ranks 1 of"),
        (9, ".kb-online-softmax", "[name=step]", ["End"], "", "same as ordinary"),
        (9, ".kb-masks", "[value=window]", ["Space"], "28 full, 8 masked", "13 full, 13 masked"),
        (12, ".kb-masks", "[value=causal]", ["Space"], "masked", "28 full, 8 masked"),
        (13, ".kb-pages", "[value=fork]", ["Enter"], "the tour", "Add a sequence first"),
        (14, ".kb-formats", "button:text-is('fp8_e4m3')", ["Space"], "int8", "fp8_e4m3 takes"),
        (15, ".kb-formats", "button:text-is('int4')", ["Space"], "nf4", "int4 takes"),
    ],
)
def test_an_explorer_answers_the_keyboard(page, chapter, figure, control, keys, before, after):
    page.goto(_chapter(chapter))
    explorer = page.locator(figure).first
    verdict = explorer.locator(".verdict")
    expect(verdict).to_contain_text(before)
    expect(verdict).not_to_contain_text(after)
    for key in keys:
        explorer.locator(control).press(key)
    expect(verdict).to_contain_text(after)


@pytest.mark.parametrize("chapter", [2, 9, 13])
def test_a_trace_answers_the_keyboard(page, chapter):
    page.goto(_chapter(chapter))
    explorer = page.locator(".kb-trace").first
    expect(explorer.locator(".verdict")).not_to_contain_text("sector")
    explorer.locator("[data-by='1']").press("Enter")
    expect(explorer.locator(".verdict")).to_contain_text("sector")


def test_answers_are_folded(page):
    page.goto(_chapter(2))
    answer = page.locator("details", has_text="def reverse(")
    expect(answer.locator("pre")).to_be_hidden()
    answer.locator("summary").click()
    expect(answer.locator("pre")).to_be_visible()
