"""The modules.json beside a Sentence Transformers model's config.json, which says what runs after the model."""

import json
from pathlib import Path

from pretune.schema.errors import BadInput
from pretune.workloads.json_stream import JsonStream
from pretune.workloads.source import open_source
from pretune.workloads.tally import Tally, printable
from pretune.workloads.workload import ReadOptions

_FILE_NAME = "modules.json"
_WITHOUT_PRODUCTS = ("Transformer", "Pooling", "Normalize", "LayerNorm", "Dropout")


def embeds(folder: Path, tally: Tally) -> bool:
    """Whether hidden states are pooled, so that no head runs, whichever class the configuration names."""
    if not (path := folder / _FILE_NAME).is_file():
        return False
    own = Tally(printable(str(path)), ReadOptions())  # --skip-bad would hide a Pooling
    kinds: list[str] = []

    def take(module: object) -> None:
        if not isinstance(module, dict) or not isinstance(module.get("type"), str):
            raise BadInput('expected a module with a "type"')
        kinds.append(module["type"].rpartition(".")[2][:80])

    with open_source(str(path), own.label) as source:
        stream = JsonStream(source.text, own, json.JSONDecoder(strict=False))
        own.each(stream.elements("]" if stream.take("[") else ""), take)
    if not kinds:
        own.bad("line 1", "lists no modules")
    if "Pooling" not in kinds:
        return False
    tally.note(f"took it for an embedding model, with no head, since {_FILE_NAME} lists Pooling")
    for kind in kinds:
        if kind not in _WITHOUT_PRODUCTS:
            tally.skip(f"modules of {_FILE_NAME}", kind)
    return True
