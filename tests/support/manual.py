"""The examples in the README and the docs."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(page, languages):
    return re.findall(rf"```(?:{languages})\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
