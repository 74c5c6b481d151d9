"""Photograph the top of a report, for the README. Needs chromium and the dev extra.

    PRETUNE_SNAPSHOT=h200.snapshot python benchmarks/picture.py docs/report.png resnet50 --training

All that follows the picture's name goes to `pretune report`.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

WIDTH = 1280

if len(sys.argv) < 2 or not sys.argv[1].endswith(".png"):
    sys.exit(__doc__)
with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
    report = Path(folder, "report.html")
    if status := subprocess.run([sys.executable, "-m", "pretune", "report", *sys.argv[2:], "-o", report]).returncode:
        sys.exit(status)
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    page = browser.new_page(viewport={"width": WIDTH, "height": 1200}, device_scale_factor=1.5)
    page.goto(report.as_uri())
    plots = page.locator("#plots").bounding_box()
    page.screenshot(
        path=sys.argv[1],
        full_page=True,
        clip={"x": 0, "y": 0, "width": WIDTH, "height": plots["y"] + plots["height"] + 15},
    )
