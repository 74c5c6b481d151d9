"""The known file formats. Each is a module with TITLE, `recognises(source)` and `read(source, tally)`."""

from pretune.workloads import (
    cublaslt_log,
    miopen,
    model_config,
    onnx_model,
    own_json,
    spreadsheet,
    torch_trace,
    tunableop,
)
from pretune.workloads.source import Source
from pretune.workloads.tally import Tally, Unreadable

# The first that recognises a source reads it.
FORMATS = (onnx_model, torch_trace, model_config, cublaslt_log, miopen, tunableop, own_json, spreadsheet)
_HINTS = {
    b"PK\x03\x04": "it is a zip archive or a workbook: unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "it is a workbook: save the sheet as CSV",
}


def read_source(source: Source, tally: Tally) -> None:
    if hint := _HINTS.get(source.head[:4]):
        raise Unreadable(f"{tally.label}: {hint}")
    for known in FORMATS:
        if known.recognises(source):
            known.read(source, tally)
            return
    if any(sign in source.preview for sign in ("hipblaslt-bench", "grouped_gemm")):
        raise Unreadable(f"{tally.label}: {spreadsheet.HIPBLASLT}")
    if first := next(source.content(tally), None):
        titles = "; ".join(known.TITLE for known in reversed(FORMATS))
        raise Unreadable(f"{tally.label}, line {first[0]}: {first[1][:40]!r} begins no known format ({titles})")
