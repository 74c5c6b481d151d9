import importlib.util

import pytest

from tests.support.programs import need_module

if importlib.util.find_spec("torch") is None:

    def pytest_pycollect_makemodule(module_path, parent):
        need_module("torch")


@pytest.fixture(autouse=True)
def patient(pretune_home, monkeypatch):
    """On a loaded machine the default wait can run out, which would count as a miss."""
    monkeypatch.setenv("PRETUNE_TIMEOUT_MS", "20000")


@pytest.fixture(autouse=True)
def pytorch_restored():
    import torch

    import pretune.torch

    torch.backends.cudnn.conv.fp32_precision = "ieee"
    yield
    pretune.torch.disable()
    torch.use_deterministic_algorithms(False)
    torch.backends.cudnn.conv.fp32_precision = "tf32"
    torch.backends.cudnn.enabled = True
    torch.backends.cuda.matmul.fp32_precision = "none"
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = True
