"""The files beside a model's config.json that change what runs."""

from pathlib import Path
from typing import Any

from pretune.workloads.json_stream import JsonStream
from pretune.workloads.source import open_source
from pretune.workloads.tally import Tally
from pretune.workloads.workload import ReadOptions

ADAPTER_FILE = "adapter_config.json"
_WITHOUT_PRODUCTS = ("Transformer", "Pooling", "Normalize", "LayerNorm", "Dropout")


def fields_beside(folder: Path, tally: Tally) -> dict[str, Any]:
    """What they say, as further fields of the configuration. Quantization goes under its file's name."""
    paths = sorted(path for path in folder.glob("*quant*.json") if path.name[0] != ".")
    fields: dict[str, Any] = {path.name: _objects(path, "setting")[0] for path in paths}
    if (folder / ADAPTER_FILE).is_file():
        tally.note(f"left out the layers that the adapter in {ADAPTER_FILE} adds")
    if (path := folder / "sentence_bert_config.json").is_file():
        fields["max_seq_length"] = _objects(path, "setting")[0].get("max_seq_length")
    if (path := folder / "modules.json").is_file():  # Sentence Transformers' steps
        kinds = [module["type"].rpartition(".")[2] for module in _objects(path, "module", "type")]
        if "Pooling" in kinds:
            fields["is_pooled"] = True
            tally.note("took it for an embedding model, with no head, since modules.json lists Pooling")
            for kind in kinds:
                if kind not in _WITHOUT_PRODUCTS:
                    tally.skip("modules of modules.json", kind)
    return fields


def _objects(path: Path, what: str, *text_fields: str) -> list[dict[str, Any]]:
    tally = Tally(str(path), ReadOptions())  # without --skip-bad, which would change the model in silence
    with open_source(str(path), tally.label) as source:
        found = list(JsonStream(source.text, tally).values())
    if not found:
        tally.bad("line 1", f"lists no {what}s")
    for line, value in found:
        if not isinstance(value, dict) or not all(isinstance(value.get(name), str) for name in text_fields):
            tally.bad(f"line {line}", f'expected a {what} with a "{text_fields[0]}"' if text_fields else "expected {")
    return [value for _, value in found]
