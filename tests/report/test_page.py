"""The page, in a real browser with no network."""

import json
from itertools import pairwise

import pytest

from pretune import settings
from pretune.cache.library import open_library
from pretune.report import page as page_module
from pretune.report.findings import gather
from pretune.schema.gemm import Gemm
from pretune.schema.plan import CublasLtPlan, plan_id
from pretune.schema.problem import problem_fields
from pretune.schema.target import Ceilings
from tests.support.programs import need_module, need_program
from tests.support.records import H200, H200_UPGRADED, gemm
from tests.support.reports import HOSTILE, UNFUSED, publish
from tests.support.workloads import run


@pytest.fixture(scope="module")
def browser():
    chromium = need_program("chromium")
    with need_module("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens report.html, and fails the test if the page logs an error or asks for anything else."""
    path, faults = tmp_path / "report.html", []
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda message: faults.append(message.text))
        page.on("request", lambda request: request.url == path.as_uri() or faults.append(request.url))

        def visit(*arguments):
            if arguments:
                run("report", *arguments, "-o", path)
            page.goto(path.as_uri())
            return page

        yield visit
    assert not faults


def names(page, section="problems"):
    return [text.splitlines()[0] for text in page.locator(f"#{section} .row .name").all_inner_texts()]


def test_it_leads_with_the_time_saved_and_plots_each_tuned_problem(home, workload, visit):
    page = visit(workload, "--target", H200)
    assert page.inner_text("h1") == "515 µs saved per step"
    assert page.locator("#step b").all_inner_texts() == ["2.22 ms", "1.71 ms"]
    assert page.locator("#speedups .mark").count() == page.locator("#roofline .mark").count() == 3
    assert "f16 400 TFLOP/s" in page.text_content("#roofline")
    thin, square, fused = (bar.bounding_box()["width"] for bar in page.locator("#speedups rect:not(.reach)").all())
    assert (square / thin, fused / thin) == pytest.approx((1 / 0.25, 3 / 0.25), rel=0.02)
    assert page.is_hidden("#comparison") and page.is_hidden("#failures")


def test_the_table_sorts_filters_and_opens(home, workload, visit):
    page = visit(workload, "--target", H200)
    assert names(page) == [HOSTILE, "square", "fused", "untuned"]
    page.click("#problems th:has-text('Speedup')")
    assert names(page) == ["fused", "square", HOSTILE, "untuned"]
    page.click("#problems th:has-text('Speedup')")
    assert names(page) == [HOSTILE, "square", "fused", "untuned"]
    page.fill("#problems input", "GEMM m=1000")
    assert names(page) == ["square"]
    page.fill("#problems input", "")
    page.select_option("#problems select", "Convolutions")
    page.press("#problems .name", "Enter")
    assert page.locator(".plans tbody tr").count() == 2
    assert plan_id(UNFUSED) in page.inner_text(".plans") and "Rejected: 1 slow" in page.inner_text(".details")
    page.click("#problems .row")
    assert page.is_hidden(".plans")


def test_a_bar_opens_its_row_and_names_stay_text(home, workload, visit):
    page = visit(workload, "--target", H200)
    page.fill("#problems input", "nothing matches this")
    page.locator("#speedups .mark").first.click()
    assert page.inner_text(".opened .name").startswith(HOSTILE)
    assert page.locator("img").count() == 0 and page.title().startswith("pretune: ")


def test_failures_and_what_an_upgrade_would_slow_down(fleet, workload, visit):
    page = visit(workload, "--target", H200, "--target", H200_UPGRADED)
    assert "untunable: it needs <b>90</b> GiB" in page.inner_text("#failures")
    assert "B has cuDNN 9.20.0, not 9.19.0" in page.inner_text("#comparison")
    page.select_option("#comparison select", "Slower on B")
    assert names(page, "comparison") == ["square"]
    assert "+50.0%" in page.inner_text("#comparison .row")


def test_a_workload_with_nothing_tuned(home, visit):
    page = visit("demo", "--target", H200)
    assert page.inner_text("h1") == "Nothing is tuned yet"
    assert len(names(page)) == 8 and page.is_hidden("#roofline")


def test_a_large_report_is_cut_and_paged_but_totals_everything(visit, tmp_path, monkeypatch):
    monkeypatch.setattr(page_module, "MAX_ROWS", 150)
    publish("cpu", [(gemm(m), ["only"], 10.0) for m in range(1, 201)])
    with open_library(settings.load()) as library:
        (tmp_path / "report.html").write_text(page_module.render_page(gather(library, ["cpu"], None, None)))
    page = visit()
    assert page.inner_text("h1") == "2.00 ms saved per step"
    assert "say nothing about a GPU" in page.inner_text(".summary") and "150 of 200" in page.inner_text("#notes")
    assert len(names(page)) == 100
    page.click(".more")
    assert len(names(page)) == 150


def test_close_ceilings_and_shared_names_can_be_told_apart(visit, tmp_path):
    ceilings = {"bf16": 825.0, "f16": 785.0, "tf32": 424.0, "f32": 40.0}
    problems = [Gemm(dtype=dtype, m=m, n=500, k=500) for m, dtype in enumerate(ceilings, 1)]
    publish(H200, [(problem, [CublasLtPlan(66)], 10.0) for problem in problems], Ceilings(4000.0, ceilings))
    (tmp_path / "w").write_text("".join(json.dumps(problem_fields(p) | {"name": "layer"}) + "\n" for p in problems))
    page = visit(tmp_path / "w")
    boxes = [label.bounding_box() for label in page.locator("#roofline .ceiling").all()]
    assert len(boxes) == 4 and all(above["y"] + above["height"] <= below["y"] + 1 for above, below in pairwise(boxes))
    assert "gemm 3\u00d7500\u00d7500" in page.text_content("#speedups")
