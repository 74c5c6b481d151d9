"""Log lines, as text or as one JSON object each."""

import json
import logging
from datetime import UTC, datetime
from typing import TextIO


class _Formatter(logging.Formatter):
    def __init__(self, source: str, as_json: bool) -> None:
        super().__init__()
        self._source = source
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        level, message = record.levelname.lower(), super().format(record)
        if not self._as_json:
            return f"{time} {level} [{self._source}] {message}"
        fields = getattr(record, "fields", {})
        return json.dumps({"time": time, "level": level, "source": self._source, "message": message, **fields})


def start_logging(source: str, *, as_json: bool, stream: TextIO | None = None) -> None:
    """Log to `stream` or standard error. A call's `extra={"fields": {...}}` adds to its JSON object."""
    handler = logging.StreamHandler(stream)
    handler.setFormatter(_Formatter(source, as_json))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("pretune").setLevel(logging.INFO)
    logging.captureWarnings(True)
