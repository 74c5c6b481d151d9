"""The page, in a real browser with no network."""

import csv
import json
import sys
from itertools import pairwise
from math import dist

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from pretune import settings
from pretune.cache.library import open_library
from pretune.report import page as page_module
from pretune.report.findings import gather
from pretune.report.units import duration
from pretune.schema.gemm import Gemm
from pretune.schema.plan import Composite, CublasLtPlan, Inner, plan_id
from pretune.schema.problem import ALTERNATIVE, problem_fields, problem_key
from pretune.schema.serving import serving
from pretune.schema.target import Ceilings
from pretune.workloads import read_workloads
from tests.support.faults.sitecustomize import RAISES, SEGFAULTS
from tests.support.fleet import write_workload
from tests.support.programs import need_module, need_program
from tests.support.ranges import made_up
from tests.support.records import H200, H200_UPGRADED, gemm
from tests.support.reports import CASES, ENTRIES, HOSTILE, UNFUSED, publish, publish_cases, write_entries
from tests.support.tuning import keep

TIMES = "\u00d7"
PROGRAM = f"""
import torch
from torch import nn
linear, depthwise, head = nn.Linear(32, 48), nn.Conv1d(256, 256, 3, groups=256).double(), nn.Linear(32, 12)
with torch.no_grad():
    for tokens in range(8, 64):
        linear(torch.randn(tokens, 32))
        depthwise(torch.randn(1, 256, tokens).double())
        head(torch.randn(4, 32))
        torch.randn({RAISES}, 8) @ torch.randn(8, 8)
"""
UNREADABLE = """() => {
  const walker = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
  const [range, faults] = [document.createRange(), []];
  for (let text; (text = walker.nextNode()); ) {
    range.selectNode(text);
    const box = range.getBoundingClientRect();
    const frame = text.parentElement.closest("section, main").getBoundingClientRect();
    const outside = box.left < frame.left || box.right > Math.min(frame.right, innerWidth);
    if (box.width && (outside || box.height < 11)) faults.push(text.data);
  }
  return faults;
}"""


def resize(page, section, width, height):
    """Waits for the redrawn plot by a selector: `wait_for_function` polls with eval, which the page forbids."""
    page.set_viewport_size({"width": width, "height": height})
    frame_width = page.locator(f"{section} .frame").evaluate("frame => frame.clientWidth")
    page.wait_for_selector(f"{section} svg[width='{frame_width}']")


@pytest.fixture(scope="module")
def browser():
    chromium = need_program("chromium")
    with need_module("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser, cli, tmp_path):
    """Opens report.html, and fails the test if the page logs an error or asks for anything else."""
    path, faults = tmp_path / "report.html", []
    with browser.new_context(offline=True, device_scale_factor=2) as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda message: faults.append(message.text))
        page.on("request", lambda request: request.url == path.as_uri() or faults.append(request.url))

        def visit(*arguments):
            if arguments:
                ended = cli("report", *arguments, "-o", path)
                assert not ended.status, ended.err
            page.goto(path.as_uri())
            return page

        yield visit
    assert not faults


def names(page, section="problems"):
    return [text.splitlines()[0] for text in page.locator(f"#{section} .row .name").all_inner_texts()]


def test_it_leads_with_the_coverage_and_plots_each_tuned_problem(home, workload, visit):
    page = visit(workload, "--target", H200)
    assert page.inner_text("h1") == "3 of 4 problems tuned"
    assert page.inner_text(".summary").startswith("That is 10% of the workload's calls, and over 99% of its arithmetic")
    assert "The 3 tuned alone take 1.71 ms per step" in page.inner_text(".summary")
    speedups = [text for text in page.locator("#figures dd").all_inner_texts() if TIMES in text]
    assert len(speedups) == 3 and all(text.endswith("3 of 4 problems only") for text in speedups)
    assert page.locator("#step b").all_inner_texts() == ["2.22 ms", "1.71 ms"]
    assert page.locator("#speedups .mark").count() == page.locator("#roofline .mark").count() == 3
    assert "f16 400 TFLOP/s" in page.text_content("#roofline")
    thin, square, fused = (bar.bounding_box()["width"] for bar in page.locator("#speedups .length").all())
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
    assert page.locator(".opened .name:focus").count() == 1
    assert page.locator("img").count() == 0 and page.title().startswith("pretune: ")


def test_failures_and_what_an_upgrade_would_slow_down(fleet, workload, visit):
    page = visit(workload, "--target", H200, "--target", H200_UPGRADED)
    assert "untunable: it needs <b>90</b> GiB" in page.inner_text("#failures")
    assert "B has cuDNN 9.20.0, not 9.19.0" in page.inner_text("#comparison")
    page.select_option("#comparison select", "Slower on B")
    assert names(page, "comparison") == ["square"]
    assert "+50.0%" in page.inner_text("#comparison .row")


def test_records_that_no_trusted_key_signed_are_failures(home, workload, visit, tmp_path, monkeypatch):
    key = Ed25519PrivateKey.generate().public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    (tmp_path / "trusted.pem").write_bytes(key)
    monkeypatch.setenv("PRETUNE_TRUSTED_KEYS_FILE", str(tmp_path / "trusted.pem"))
    page = visit(workload, "--target", H200)
    assert page.inner_text("h1") == "Nothing is tuned yet" and page.inner_text("#failures").count("not signed") == 3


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
    assert page.inner_text("h1") == "200 problems tuned" and "step" not in page.inner_text("main").lower()
    assert page.locator("#step b").all_inner_texts() == ["4.00 ms", "2.00 ms"]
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
    assert "layer: tf32 m=3" in page.locator("#speedups .label").all_inner_texts()


def test_a_gain_is_in_the_headline_only_if_it_is_measured_and_the_whole_workloads(visit, tmp_path):
    workload = publish_cases(tmp_path / "w", ["slow heuristic", "pool"])
    page = visit(workload)
    assert page.inner_text("h1") == "All 2 problems tuned: 25.0 µs saved per step" and page.is_hidden("#caveats")
    assert "The baseline is PyTorch 2.11.0." in page.inner_text(".summary")
    page = visit(write_entries(workload, [(CASES["pool"].problem, "", 1)], steps_known=False))
    assert page.inner_text("h1") == "1 problem tuned: kernels at 4.00x"
    assert "step" not in page.inner_text("main").lower()
    page = visit(publish_cases(workload, ["old"]))
    assert page.inner_text("h1") == "1 problem tuned, gain not measured"
    assert "not a measured gain" in page.inner_text("#speedups h2") and "pretune tune" in page.inner_text("#caveats")
    assert page.locator(".gain").count() == 0


def test_it_says_what_stands_between_a_plan_and_its_gain(visit, tmp_path):
    page = visit(publish_cases(tmp_path / "w"))
    assert page.inner_text("h1") == "All 6 problems tuned"
    assert page.locator("#step b").all_inner_texts() == ["100 µs", "76.0 µs"]
    assert "old" not in page.locator("#speedups .label").all_inner_texts()
    unmeasured, wrong, held = page.locator("#caveats li").all_inner_texts()
    assert "No baseline was measured for 1" in unmeasured and "proved wrong for 1" in wrong
    assert "--workspace-limit 851MiB would save 14.0 µs more per step" in held
    page.select_option("#problems select", "Held back by the workspace limit")
    page.click("#problems .row")
    assert page.locator(".verdict").all_inner_texts() == [
        "Held back: it needs more than 256 MiB, and --workspace-limit 851MiB frees it",
        "Served",
    ]
    page.select_option("#problems select", "Pooling")
    assert names(page) == ["pool"] and "200 GB/s" in page.inner_text("#problems .row")
    assert "pooling" in page.inner_text("#speedups .caption")


def test_the_filter_matches_words_that_are_shown(visit, tmp_path):
    problems = {"half": Gemm(dtype="f16", m=10, n=8, k=8), "brain": Gemm(dtype="bf16", m=100, n=8, k=8)}
    keyed = next(problem for m in range(1000, 9000) if "f16" in problem_key(problem := gemm(m)))
    problems["keyed (a+b)"] = keyed
    hidden = Composite("pad", (), (Inner(problems["half"], CublasLtPlan(66)),))
    publish(H200, [(problem, [hidden], 10.0) for problem in problems.values()])
    page = visit(write_entries(tmp_path / "w", [(problem, name, 1) for name, problem in problems.items()]))
    expected = {"f16": ["half"], "BF": ["brain"], "m=10": ["half"], "pad bra": ["brain"], "[": []}
    expected |= {"(a+b": ["keyed (a+b)"], problem_key(keyed): ["keyed (a+b)"]}
    for query, found in expected.items():
        page.fill("#problems input", query)
        assert names(page) == found, query


def test_a_click_on_the_roofline_opens_the_nearest_problem_and_lists_those_on_top_of_it(visit, tmp_path):
    twins = [Gemm(dtype="f16", m=1000, n=1000, k=1000, trans_a=flag) for flag in (False, True)]
    large, small, far = (Gemm(dtype="f16", m=m, n=1000, k=1000) for m in (100, 101, 1))
    times = {
        "large": (large, 10.0),
        "small": (small, 8.8),
        "far": (far, 10.0),
        "a": (twins[0], 9.0),
        "b": (twins[1], 9.0),
    }
    publish(H200, [(problem, [CublasLtPlan(66)], time_us) for problem, time_us in times.values()])
    entries = [(problem, name, 1000 if name == "large" else 1) for name, (problem, _) in times.items()]
    page = visit(write_entries(tmp_path / "w", entries))

    def point_at(problem):
        dot = page.locator(f'#roofline [data-key="{problem_key(problem)}"] circle:not(.before)')
        dot.scroll_into_view_if_needed()
        box = dot.bounding_box()
        page.mouse.move(*(centre := (box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)))
        return centre

    assert 4 < dist(point_at(large), point_at(small)) < 8  # the small dot lies within the large one
    for name in ("large", "small", "far"):
        centre = point_at(times[name][0])
        assert page.inner_text(".readout").startswith(f"{name}: 20.0 µs")
        page.mouse.click(*centre)
        assert [text.split()[0] for text in page.locator(".opened .name").all_inner_texts()] == [name]
    page.mouse.click(*point_at(twins[1]))
    assert names(page) == ["a", "b"]
    page.click("#problems .reset")
    assert len(names(page)) == 5


def test_at_any_width_all_text_is_whole_legible_and_inside_the_window(fleet, visit, tmp_path):
    publish_cases(tmp_path / "w")
    long = "encoder.blocks.11.attention.output_projection." * 2
    entries = [(record.problem, long + name, 1) for name, record in CASES.items()]
    page = visit(write_entries(tmp_path / "w", entries + ENTRIES), "--target", H200, "--target", H200_UPGRADED)
    assert {long + "held", long + "pool"} < set(page.locator("#speedups .label").all_inner_texts())
    page.click("#problems .row:has-text('851MiB')")
    for width in (320, 600, 1001, 1280):
        resize(page, "#roofline", width, 800)
        assert page.evaluate(UNREADABLE) == [], width


def test_a_real_recording_with_ranges_and_a_failure_on_two_targets(redis_url, lab, visit, tmp_path, monkeypatch):
    need_module("torch")
    monkeypatch.setenv("PRETUNE_URL", redis_url)
    other, seen = "numpy-sm00x1-cu0-cudnn0-lt0", tmp_path / "seen.jsonl"
    assert lab.run("run", "--device", "cpu", "--record", seen, "--", sys.executable, "-c", PROGRAM).returncode == 0
    only_first = write_workload(tmp_path / "first", [gemm(SEGFAULTS)])
    untuned = write_workload(tmp_path / "untuned", [Gemm(dtype="f32", m=7, n=7, k=7)])
    tune = "--device", "cpu", "--effort", "quick"
    first, second = lab.start("tune", seen, only_first, *tune), lab.start("tune", seen, *tune, FAULTS_TARGET=other)
    assert (first.wait(180), second.wait(180)) == (1, 1)
    page = visit(seen, only_first, untuned, "--target", "cpu", "--target", other)
    assert page.inner_text("h1") == "114 of 116 problems tuned"
    assert page.inner_text("#caveats li code") == f"pretune tune {seen} {only_first} {untuned} --device cpu"

    for failure, target in zip(page.locator("#failures li").all_inner_texts(), "AB", strict=True):
        assert f"m={RAISES} n=8 k=8 on {target}" in failure and "ValueError: a bug [bold]in the search" in failure
    page.click("#failures summary")
    assert "in faulty_tune" in page.inner_text("#failures pre")

    bars = page.locator("#speedups .mark").all_inner_texts()
    assert sorted(("and 55 more of its family" in bar) + ("estimated" in bar) for bar in bars) == [0, 0, 2, 2]
    assert page.locator("#ranges .range").count() == 2 and "m=6~79" in page.inner_text("#ranges")
    assert len(names(page)) == 100
    page.click("#problems .more")
    rows = page.locator("#problems .row").all_inner_texts()
    assert len(rows) == 116 and sum("estimated" in row and "in the range" in row for row in rows) == 112
    page.click("#speedups .mark:has-text('conv')")
    assert not any(
        "µs" in text for text in page.locator("#problems .details p:has-text('Heuristic')").all_inner_texts()
    )

    items = [item for item in read_workloads([str(seen)]).items if getattr(item.problem, "m", 0) != RAISES]
    with open_library(settings.load()) as library:
        a, b = (library.answers(target, [item.problem for item in items]) for target in ("cpu", other))
    before, after = (sum(it.count * serving(at).time_us for it, at in zip(items, on, strict=True)) for on in (a, b))
    verdict = page.inner_text("#comparison")
    assert f"the 113 tuned on both goes from {duration(before)} to {duration(after)} (" in verdict
    assert "1 with a plan on A and none on B" in verdict and "cuDNN 0, not none" in verdict
    page.fill("#comparison input", "m=20")
    assert page.inner_text("#comparison .row").count("estimated") == 2
    page.fill("#comparison input", f"m={SEGFAULTS}")
    page.click("#comparison .row")
    assert page.inner_text("#comparison .details").count("1 crashed the device process") == 1
    for width in (320, 1280):
        resize(page, "#roofline", width, 800)
        assert page.evaluate(UNREADABLE) == [], width


def test_ranges_show_as_speedup_over_size(visit, tmp_path):
    keep(ranges := made_up((2, 99, "split_k"), (100, 4000), target=H200))
    page = visit(write_workload(tmp_path / "w", [ranges.record.problem, gemm(7)]))
    assert page.locator("#ranges .range").count() == 1
    dots = [(dot.bounding_box(), dot.text_content()) for dot in page.locator("#ranges circle").all()]
    assert [words for _, words in dots][1:3] == [
        f"m=99: 2.00{TIMES}, NumPy split_k",
        f"m=100: 1.00{TIMES}, the baseline",
    ]
    assert dots[0][0]["x"] < dots[1][0]["x"] < dots[3][0]["x"] and dots[0][0]["y"] == dots[1][0]["y"] < dots[3][0]["y"]
    page.click("#ranges button")
    assert "m=100~4000: the baseline" in page.inner_text(".details:visible")
    resize(page, "#ranges", 360, 700)
    assert page.locator("#ranges svg").evaluate("plot => plot.clientWidth") < 360
    assert page.evaluate(UNREADABLE) == []


def test_recorded_sizes_that_ranges_serve_share_a_plot_and_are_marked_as_estimates(visit, tmp_path):
    keep(made_up((2, 99, "split_k"), (100, 4000, "matmul"), target=H200))
    page = visit(write_entries(tmp_path / "w", [(gemm(m), f"at {m}", 1) for m in range(30, 150)]))
    assert page.locator("#ranges .range").count() == 1 and page.locator("#ranges circle").count() == 4
    assert f"and 119 more of its family: 2.00{TIMES}" in page.inner_text("#ranges button")
    assert "Ranges: m=2~99; m=100~4000" in page.inner_text("#ranges")
    rows = page.locator("#problems .row").all_inner_texts()
    assert len(rows) == 100 and all("estimated" in row and "in the range m=" in row for row in rows)


def test_a_partly_tuned_workload_leads_with_the_next_command_and_states_its_saving(home, visit, tmp_path):
    page = visit(workload := write_entries(tmp_path / "my work"), "--target", H200)
    assert page.locator("#caveats li code").first.inner_text() == f"pretune tune '{workload}'"
    assert "only 10% of the calls" in page.inner_text("#caveats li")
    assert page.inner_text("#figures div:has-text('Saved per step') dd").startswith("515 µs")


def test_a_fused_alternative_has_a_row_but_no_bar_and_no_saving(home, visit, cli, tmp_path):
    entries = [(problem, ALTERNATIVE if name == "fused" else name, calls) for problem, name, calls in ENTRIES]
    page = visit(workload := write_entries(tmp_path / "w", entries), "--target", H200)
    assert ALTERNATIVE in names(page) and page.locator("#speedups .mark").count() == 2
    rows = csv.DictReader(cli("report", workload, "--target", H200, "--format", "csv").out.splitlines())
    saved = {row["name"]: (row["saved_us"], row["saved_us_per_step"]) for row in rows}
    assert saved[ALTERNATIVE] == ("0.0", "0.0") and saved["square"] == ("1000.0", "100.0")


def test_a_row_that_runs_the_baseline_says_why_and_is_without_a_plan(visit, tmp_path):
    page = visit(publish_cases(tmp_path / "w", ["noise", "pool"]))
    page.select_option("#problems select", "Without a plan")
    assert names(page) == ["noise"] and "best plan: " in page.inner_text("#problems .row")


def test_rates_of_different_units_are_sorted_apart(visit, tmp_path):
    publish_cases(tmp_path / "w", ["pool"])
    fast, slow = (Gemm(dtype="f16", m=m, n=1000, k=1000) for m in (2000, 10))  # 400 and 2 TFLOP/s, around 200 GB/s
    publish(H200, [(problem, [CublasLtPlan(66)], 10.0) for problem in (fast, slow)])
    entries = [(CASES["pool"].problem, "pool", 1), (slow, "slow", 1), (fast, "fast", 1)]
    page = visit(write_entries(tmp_path / "w", entries))
    page.click("#problems th:has-text('Rate')")
    assert names(page) == ["fast", "slow", "pool"]


def test_dragging_over_a_name_selects_it_and_opens_nothing(home, workload, visit):
    page = visit(workload, "--target", H200)
    name = page.locator("#problems .name", has_text="square")
    name.scroll_into_view_if_needed()
    box = name.evaluate("at => { const it = new Range(); it.selectNode(at.firstChild); return it.getClientRects()[0] }")
    page.mouse.move(box["x"] + 1, middle := box["y"] + box["height"] / 2)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] - 1, middle, steps=5)
    page.mouse.up()
    assert page.evaluate("String(getSelection())") == "square" and page.locator(".opened").count() == 0
