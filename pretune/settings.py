"""The one place that reads the environment."""

import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Settings:
    url: str | None
    broker_url: str | None
    home: Path
    snapshot: Path | None
    disable: str


def load(url: str | None = None) -> Settings:
    """Read the settings now. `url` takes the place of PRETUNE_URL."""
    env = {name: value for name, value in os.environ.items() if value}
    url = url or env.get("PRETUNE_URL")
    data = Path(env.get("XDG_DATA_HOME", "~/.local/share"))
    return Settings(
        url=url,
        broker_url=env.get("PRETUNE_BROKER_URL", url),
        home=Path(os.path.expanduser(env.get("PRETUNE_HOME", data / "pretune"))),  # noqa: PTH111 - never raises
        snapshot=Path(env["PRETUNE_SNAPSHOT"]) if "PRETUNE_SNAPSHOT" in env else None,
        disable=env.get("PRETUNE_DISABLE", ""),
    )
