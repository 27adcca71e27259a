"""The HTML page, in a real browser."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import tflite_tac
from tests.report import models


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("no chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def show(browser, tmp_path):
    """Open a page from a file. The test fails on any console message, error or request."""
    page, trouble = browser.new_page(viewport={"width": 1300, "height": 1300}), []
    file = tmp_path / "report.html"
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", trouble.append)
    page.on("request", lambda request: request.url == file.as_uri() or trouble.append(request.url))

    def open_page(content):
        html = content if isinstance(content, str) else tflite_tac.inspect(content).render("html")
        file.write_text(html, encoding="utf-8")
        page.goto(file.as_uri())
        return page

    yield open_page
    page.close()
    assert trouble == []


def column(page, number):
    return page.locator(f"#rows .row > div:nth-child({number})")


def expect_selected(page, op, index=None):
    """In the table, the details and the picture alike."""
    expect(page.locator("[aria-selected=true] > div").first).to_have_text(op)
    expect(page.locator("#details dt").first).to_have_text(f"Op {op}")
    expect(page.locator(".node:has(.ring)")).to_have_attribute("data-index", index or op)
    expect(page.locator(".ring")).to_be_in_viewport()


def test_the_picture_marks_blockers_partitions_and_transfers(show):
    page = show(models.blocked())

    expect_selected(page, "2")
    expect(page.locator("#graph .node.refused.cpu")).to_have_count(1)
    expect(page.locator("#graph .node.stranded.cpu")).to_have_count(2)
    expect(page.locator("#graph .node.d0")).to_have_count(3)
    expect(page.locator("#graph")).to_contain_text("func_1_GPU_FLOAT")
    # Up after the blocker, and down at the output.
    assert page.locator("#graph .diamond").get_attribute("d").count("M") == 2


def test_plan_and_forecast_can_be_compared(show):
    page = show(tflite_tac.inspect(models.clean(), pin_type="TANH=CPU").render("html"))
    tanh = page.locator("#graph [data-index='1']")

    expect(tanh).not_to_contain_text("CPU")
    page.get_by_role("button", name="Plan").first.click()
    expect(tanh).not_to_contain_text("GPU")
    page.get_by_role("button", name="Compare").click()
    expect(tanh.locator("text")).to_have_text(["1 TANH", "GPU P0", "CPU P1"])


def test_selection_links_the_table_and_the_picture(show):
    page = show(models.blocked())

    page.click("#graph [data-index='4']")
    expect_selected(page, "4")
    page.click("#rows [data-place='0']")
    expect_selected(page, "0")
    page.keyboard.press("ArrowDown")
    expect_selected(page, "1")
    page.click(".findings button")
    expect_selected(page, "2")


def test_search_and_sort(show):
    page = show(models.blocked())

    page.fill("#search", "conv gpu")
    expect(column(page, 1)).to_have_text(["3", "4"])
    expect(page.locator("#graph .node.dim")).to_have_count(4)
    expect_selected(page, "3")
    page.fill("#search", "gpu")
    expect(column(page, 1)).to_have_text(["3", "4", "5"])
    page.fill("#search", "no such op")
    expect(page.locator("#count")).to_have_text("0 of 6 match")
    page.click("[data-type=TANH]")
    expect(column(page, 1)).to_have_text(["1"])
    page.fill("#search", "")
    page.click("#head >> text=Type")
    expect(column(page, 1)).to_have_text(list("503421"))
    page.click("#head >> text=Cost")
    expect(column(page, 1).first).to_have_text("0")
    expect(column(page, 1).last).to_have_text("5")


def test_a_large_model_draws_only_what_is_in_view(show):
    page = show(models.residual(6000))

    page.fill("#search", "block_1199/add")
    expect_selected(page, "5999")
    page.fill("#search", "")
    page.click("#strip", position={"x": 0, "y": 20})
    expect(page.locator("#graph [data-index='5999']")).to_have_count(0)
    expect(page.locator("#graph [data-index='3']")).to_have_count(1)
    assert page.locator("*").count() < 1500


def test_a_search_reaches_into_other_subgraphs(show):
    page = show(models.signatures(encode=["conv"], empty=[], decode=["ABS", "custom", "TANH"]))

    page.select_option("#subgraph", "0")
    expect_selected(page, "0:0", "0")
    page.fill("#search", "tanh")
    expect_selected(page, "2:2", "2")
    expect(page.locator("#subgraph")).to_have_value("2")


@pytest.mark.parametrize("width", [1300, 400])
def test_names_stay_text_and_inside_the_page(show, width):
    page = show(models.nasty())
    page.set_viewport_size({"width": width, "height": 900})

    page.fill("#search", "onerror refused")
    expect(page.locator("#details")).to_contain_text(models.NASTY_NAMES[0])
    page.fill("#search", "wwwww refused")
    expect(page.locator("#details")).to_contain_text("w" * 2000)
    assert page.evaluate("[window.broken, document.images.length]") == [None, 0]
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_it_follows_dark_mode(show):
    page = show(models.wrong_pad())
    light = page.evaluate("getComputedStyle(document.body).color")

    page.emulate_media(color_scheme="dark")

    assert page.evaluate("getComputedStyle(document.body).color") != light
    expect(page.locator("#graph .badge.hazard")).to_have_count(1)


def test_it_works_inside_a_notebook(show):
    cell = tflite_tac.inspect(models.blocked())._repr_html_()
    frame = show(f"<!doctype html><link rel=icon href=data:,>{cell}").frame_locator("iframe")

    frame.locator("#search").fill("tanh")

    expect(frame.locator("#count")).to_have_text("1 of 6 match")


def test_the_page_of_check_holds_each_models_page(show):
    page = show(tflite_tac.check([models.clean(), models.blocked()], max_cpu_ops=0).render("html"))

    expect(page.locator("h1")).to_have_text("2 models: 1 passed, 1 failed")
    page.locator("summary").first.click()
    expect(page.frame_locator("iframe").first.locator("#graph .node.refused")).to_have_count(1)
