"""Search, on the built site. What is asked for comes from the pages, so their wording is free."""

import pytest

from kernelbook.notebook import shipped
from tests.site import test_site

address, browser, tab, page = test_site.address, test_site.browser, test_site.tab, test_site.page
expect, pytestmark = test_site.expect, test_site.pytestmark

# One call asks them all: a round trip to the browser for each is far slower.
BEST_RESULTS = """queries => queries.map((query) => {
  const input = document.querySelector(".kb-search input");
  input.value = query;
  input.dispatchEvent(new Event("input"));
  return [...document.querySelectorAll(".kb-search li > a")].slice(0, 3).map((link) => link.href);
})"""
TRACEBACK = (
    'Traceback (most recent call last): File "/home/me/train.py", line 31, in <module> '
    "softmax_kernel[grid](x, out, n, BLOCK=1000) ^^^^ triton.compiler.errors.CompilationError: "
    "at 4:11: cols = tl.arange(0, BLOCK) ^ ValueError: "
)


def _read(page, name, selector, holder):
    """The text of each such element of a page, and the address of what holds it."""
    page.goto(name)
    read = "(all, holder) => all.map((e) => [e.textContent.trim(), e.closest(holder).id])"
    found = page.locator(selector).evaluate_all(read, holder)
    return [(text, f"{page.url}#{anchor}") for text, anchor in found]


def _missed(page, wanted, among):
    page.goto("search.html")
    results = page.evaluate(BEST_RESULTS, [query for query, _ in wanted])
    pairs = zip(wanted, results, strict=True)
    return [(query, best) for (query, link), best in pairs if link not in best[:among]]


def test_every_error_message_finds_its_section_first(page):
    messages = _read(page, "book/appendices/errors.html", "section > .highlight-text", "section")
    assert len(messages) > 50
    as_raised = [
        (TRACEBACK + text.replace("...", "fp32[64, 8]").replace("\n", " "), link)
        for text, link in messages
    ]
    assert _missed(page, as_raised + messages[::5], among=1) == []


def test_a_term_or_a_name_finds_its_entry(page):
    terms = _read(page, "book/appendices/glossary.html", "p[id^=term-] > strong:first-child", "p")
    names = _read(page, "book/appendices/api.html", "dl.function > dt[id]", "dt")
    assert min(len(terms), len(names)) > 50
    qualified = [(link.partition("#")[2], link) for _, link in names[::10]]
    assert _missed(page, terms[::8] + qualified, among=3) == []


def test_a_kernels_name_finds_its_source_and_ordinary_words_do_not(page, address):
    kernels = [d for d in shipped.definitions() if d.is_kernel]
    wanted = [(k.name, f"{address}book/{k.page}.html#{k.name}") for k in kernels]
    assert len(wanted) > 30
    assert _missed(page, wanted, among=1) == []

    field, results = page.locator(".kb-search input"), page.locator(".kb-search li > a")
    field.fill("softmax kernel")
    expect(results.first).to_be_visible()
    assert page.locator(".kb-search a[href^='book/source/']").count() == 0

    field.fill("specialised_tiles_kernel")
    results.first.click()
    expect(
        page.locator("article pre", has_text="def _specialised_tiles_kernel")
    ).to_be_in_viewport()


@pytest.mark.parametrize("screen", [test_site.DESKTOP, test_site.PHONE])
def test_a_result_opens_at_its_section_with_no_server(page, browser, screen):
    page.goto(test_site.CHAPTERS[5])
    titles = page.locator("article h2").evaluate_all("all => all.map((e) => e.textContent)")
    title = max(titles[len(titles) // 2 :], key=len).removesuffix("#")

    with browser.new_page(viewport=screen, offline=True) as reader:
        reader.goto((test_site.SITE / "book/welcome.html").as_uri())
        reader.keyboard.press("Control+k")
        reader.keyboard.insert_text(title)
        reader.keyboard.press("Enter")
        reader.locator(f".kb-search a[href^='{test_site.CHAPTERS[5]}']", has_text=title).click()
        heading = reader.locator("article h2", has_text=title)
        expect(heading).to_be_attached(timeout=30_000)
        reader.wait_for_load_state()
        reader.evaluate("MathJax.startup.promise")
        expect(heading).to_be_in_viewport()
        reader.go_back()
        expect(reader.locator(".kb-search input")).to_have_value(title)


def test_any_query_is_only_text(page):
    page.goto("search.html?q=<img src=x onerror=alert(1)> constructor (")
    assert page.locator(".kb-search img").count() == 0
    field, status = page.locator(".kb-search input"), page.locator(".kb-search [role=status]")
    field.fill("zzqqzz")
    expect(status).to_contain_text("Nothing")
    field.fill(f"{'a long traceback ' * 1000}the end")
    assert len(page.url) < 4000
    assert page.url.endswith("the+end")
