"""What tuning gained, as a page, CSV or JSON."""

from pretune.cli.report.command import report

__all__ = ["report"]
