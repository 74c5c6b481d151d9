"""Give an unmodified PyTorch program the fleet's plans."""

from pretune.torch.control import disable, enable, refresh, stats
from pretune.torch.measure.compare import Comparison, compare
from pretune.torch.measure.steps import step
from pretune.torch.trace.problems import problems

__all__ = ["Comparison", "compare", "disable", "enable", "problems", "refresh", "stats", "step"]

globals().pop("_after_import", lambda: None)()  # see startup/sitecustomize.py
