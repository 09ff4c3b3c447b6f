"""The page, in a real browser."""

import re

import pytest

import opforge
from opforge.cli import main
from opforge.inspection.page import page as page_of
from opforge.inspection.subject import subject_of
from tests.inspection.browser import Browser
from tests.inspection.conftest import SPEC
from tests.needs import need_installed

need_installed("ziglang")


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    browser = Browser(tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture(scope="module")
def path(spec):
    page = spec.parent / "new" / "page.html"
    assert main(["explain", str(spec), "--target", "sm_90", "--html", str(page)]) == 0
    return page


@pytest.fixture
def page(chromium, path):
    chromium.open(path)
    yield chromium
    assert not chromium.seen("Runtime.exceptionThrown") + chromium.seen("Log.entryAdded")
    assert [r["request"]["url"] for r in chromium.seen("Network.requestWillBeSent")] == [
        path.as_uri()
    ]


def texts(page, selector):
    return page.each(selector, "e.textContent.slice(e.firstChild.textContent.length)")


def line(number):
    return f"#spec p:nth-child({number})"


def in_sight(page, pane):
    box = "e.closest('.files').getBoundingClientRect(), own = e.getBoundingClientRect()"
    test = f"{{ const box = {box}; return own.top > box.top && own.bottom < box.bottom; }}"
    return any(page.each(f"#{pane} .lit", test))


def test_a_spec_line_lights_what_it_became_in_every_pane(page):
    lefts = page.each(".pane:not([hidden])", "e.getBoundingClientRect().left")
    assert len(lefts) == 4 and lefts == sorted(set(lefts)) and not texts(page, ".lit")
    page.click(line(13))
    for pane in ("cuda", "hip"):
        comment, code = (text.strip() for text in texts(page, f"#{pane} .lit"))
        assert comment.endswith(":13: q[m, n] = v[m, n] / s[m]") and "q_ = " in code
    assert "MUFU.RCP" in str(texts(page, "#cuda-asm .lit"))
    assert "FMNMX" not in str(texts(page, "#cuda-asm .lit"))
    assert all(in_sight(page, pane) for pane in ("cuda", "hip", "cuda-asm"))

    page.click(line(12))  # The second line of a statement.
    assert len(texts(page, "#spec .lit")) == 2 and "q_ = " not in str(texts(page, "#cuda .lit"))
    assert "FMNMX" in str(texts(page, "#cuda-asm .lit"))
    page.value("document.querySelector('#cuda-asm select').focus()")
    page.press("ArrowDown")
    assert page.each(".pane[hidden]", "e.id") == ["cuda-asm"] and in_sight(page, "hip-asm")
    assert "v_max" in str(texts(page, "#hip-asm .lit"))

    page.click("#only")
    assert set(page.each("#hip p", "e.checkVisibility() == e.matches('.lit')")) == {True}
    page.press("Escape")
    assert not texts(page, ".lit") and page.each("#hip p", "e.checkVisibility()")[0]


def test_functions_declarations_keys_and_the_way_back(page):
    page.click(line(1))
    assert "of_abs(x_)" in str(texts(page, "#hip .lit"))
    page.click(line(9))
    assert "float* s_;" in str(texts(page, "#cuda .lit"))
    page.press("Tab")
    page.press("Enter")
    assert texts(page, "#spec .lit") == [SPEC.splitlines()[9]]
    page.click(line(3))
    assert not texts(page, ".lit") and "no code" in page.each("#hint", "e.textContent")[0]
    page.click('#cuda-asm [data-from="0-13"]')
    assert texts(page, "#spec .lit") == [SPEC.splitlines()[12]]
    top = page.each("#cuda-asm .files", "e.scrollTop")
    page.click("#cuda-asm .step")
    assert page.each("#cuda-asm .files", "e.scrollTop") != top and in_sight(page, "cuda-asm")


def test_a_users_text_stays_text(page, spec):
    assert texts(page, "#spec p") == SPEC.splitlines()
    assert page.each("#spec h3", "e.textContent") == [str(spec)]
    assert len(page.each("script, img, b", "1")) == 1 and "squeeze" in page.value("document.title")
    (source,) = subject_of(opforge.load(spec).op(), "sm_90", None, real=True).account.sources
    assert texts(page, "#cuda p") == source.text.splitlines()


def test_a_declaration_is_that_of_the_op_and_not_of_its_neighbour(monkeypatch):
    monkeypatch.setattr("opforge.inspection.page.assembly", lambda source: [])
    both = SPEC + SPEC.partition("\n")[2].replace("squeeze", "second")
    op = opforge.loads(both).op("second")
    html = page_of(subject_of(op, "sm_90", None, real=True), "")
    lit = {key for keys in re.findall('data-from="(.*?)"', html) for key in keys.split()}
    assert "0-20" in lit and "0-7" not in lit  # Each is `input x`.


def test_a_side_that_cannot_be_built_says_why(monkeypatch):
    def absent():
        raise opforge.CompileError("no <clang> here")

    monkeypatch.setattr("opforge.runtime.clang._zig", absent)
    monkeypatch.setattr("opforge.runtime.nvrtc._library", absent)
    explanation = opforge.explain(opforge.loads(SPEC, target="gfx950").op())
    assert not explanation.kernels and "unknown: no <clang> here" in str(explanation)
    html = explanation.html()
    assert html.count('class="note">no &lt;clang&gt; here') == 2 and "squash(x) = x" in html
