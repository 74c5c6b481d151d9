import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.utils import fresh_cache


@pytest.fixture(scope="module", autouse=True)
def compiler_cache():
    with fresh_cache(), config.patch(compile_threads=1):
        yield


@pytest.fixture(autouse=True)
def nothing_compiled(pytorch_restored, monkeypatch):
    torch.backends.cudnn.conv.fp32_precision = "tf32"
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # the compilers ask in this, the older way
    torch.compiler.reset()
    counters.clear()
    torch.manual_seed(0)
