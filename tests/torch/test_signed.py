"""With trusted keys, PyTorch's calls are served only by plans that one of them signed."""

import re
import sys

import pytest

import pretune.torch
from pretune.cache.home import edit_home
from pretune.cache.signing import Keyring
from pretune.schema.errors import CacheWarning
from pretune.schema.gemm import Gemm
from pretune.torch import control
from tests.support.keys import make_keys
from tests.support.pytorch import winners
from tests.support.tuning import keep

SIZES = (8, 16, 24)  # only the first is signed
PROGRAM = f"import torch; print([int((torch.ones(n, n) @ torch.ones(n, n))[0, 0]) for n in {SIZES} * 2])"


@pytest.fixture(autouse=True)
def trusting(pretune_home, tmp_path, monkeypatch):
    ours = make_keys(tmp_path, "ours")
    signed, *unsigned = winners("cpu", [Gemm(dtype="f32", m=n, n=n, k=n) for n in SIZES])
    keep(*unsigned)
    with edit_home(pretune_home, Keyring(ours.private)) as plans:
        plans.publish(signed)
    monkeypatch.setenv("PRETUNE_TRUSTED_KEYS_FILE", str(ours.public))


def test_an_unsigned_record_is_a_miss_with_its_own_reason_and_one_warning(capsys):
    pretune.torch.enable(device="cpu", hand_back=False)
    with pytest.warns(CacheWarning, match="not signed") as caught:
        exec(PROGRAM, {})
    assert (len(caught), capsys.readouterr().out) == (1, f"{[*SIZES] * 2}\n")
    assert pretune.torch.stats() == {"served": 2, "passed": 0, "missed": 4, "handed_back": []}
    assert control.current.router.executors[-1].source.stats()["untrusted"] == 2


def test_the_same_holds_under_pretune_run(lab):
    command = lab.run("run", "--device", "cpu", "--", sys.executable, "-c", PROGRAM)
    assert command.returncode == 0 and str([*SIZES] * 2) in command.output
    assert "2 calls served, 0 passed through, 4 missed" in command.output
    assert len(re.findall("CacheWarning: .*not signed", command.output)) == 1
