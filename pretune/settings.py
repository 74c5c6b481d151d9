"""The one place that reads the environment."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, urlencode

from pretune.schema.errors import BadInput


@dataclass(frozen=True)
class Settings:
    """The URLs may hold passwords: show them through `redact`, and hand them to a child in its environment."""

    url: str | None = field(repr=False)
    broker_url: str | None = field(repr=False)
    home: Path
    snapshot: Path | None
    disable: str
    timeout_ms: str = ""  # as typed: a runtime warns of a bad value, where raising here would stop it
    baseline: str = "auto"  # as typed: auto is PyTorch's call where a worker has PyTorch, else library
    no_tf32: bool = False  # NVIDIA's libraries were told never to use it
    chooses_gpus: bool = False  # CUDA_VISIBLE_DEVICES is set, if only to nothing
    run_options: Path | None = None  # where `pretune run` left its options for the processes under it
    signing_key: Path | None = None
    trusted_keys: Path | None = None

    def checked_baseline(self) -> str:
        if (word := self.baseline.strip().lower()) not in ("auto", "library"):
            raise BadInput(f"PRETUNE_BASELINE: expected auto or library; got {self.baseline[:40]!r}")
        return word


def load(url: str | None = None) -> Settings:
    """Read the settings now. `url` takes the place of PRETUNE_URL."""
    env = {name: value for name, value in os.environ.items() if value.strip()}
    url = url or env.get("PRETUNE_URL")
    data = Path(env.get("XDG_DATA_HOME", "~/.local/share"))
    return Settings(
        url=_with_credentials(url, env),
        broker_url=_with_credentials(env.get("PRETUNE_BROKER_URL", url), env),
        home=_path(env.get("PRETUNE_HOME", data / "pretune")),
        snapshot=_path(env["PRETUNE_SNAPSHOT"]) if "PRETUNE_SNAPSHOT" in env else None,
        disable=env.get("PRETUNE_DISABLE", ""),
        timeout_ms=env.get("PRETUNE_TIMEOUT_MS", ""),
        baseline=env.get("PRETUNE_BASELINE", "auto"),
        no_tf32=env.get("NVIDIA_TF32_OVERRIDE") == "0",
        chooses_gpus="CUDA_VISIBLE_DEVICES" in os.environ,
        run_options=Path(env["PRETUNE_RUN"]) if "PRETUNE_RUN" in env else None,
        signing_key=_path(env["PRETUNE_SIGNING_KEY_FILE"]) if "PRETUNE_SIGNING_KEY_FILE" in env else None,
        trusted_keys=_path(env["PRETUNE_TRUSTED_KEYS_FILE"]) if "PRETUNE_TRUSTED_KEYS_FILE" in env else None,
    )


def allows_bf16_products() -> bool:
    """Whether PyTorch's f32 GEMMs may run as products of bf16 pieces. It is asked at each new shape."""
    return os.environ.get("PRETUNE_BF16_PRODUCTS", "").strip() == "1"


def _path(text: str | Path) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111 - never raises


def _with_credentials(url: str | None, env: Mapping[str, str]) -> str | None:
    """Append what the environment holds as URL options. What the URL itself says comes first, and wins."""
    if url is None:
        return None
    url = url.strip()
    scheme, query = url.partition(":")[0].lower(), url.rpartition("@")[2].partition("?")[2]
    variables = {"password": "PRETUNE_PASSWORD", "password_file": "PRETUNE_PASSWORD_FILE"}
    if scheme in ("rediss", "sentinels"):
        variables["ssl_ca_certs"] = "PRETUNE_CA_FILE"
    if scheme in ("sentinel", "sentinels"):
        variables["sentinel_password"] = "PRETUNE_SENTINEL_PASSWORD"
    options = {option: os.fsencode(env[name].rstrip("\r\n")) for option, name in variables.items() if name in env}
    return url.removesuffix("?") + ("&" if query else "?") + urlencode(options, quote_via=quote) if options else url
