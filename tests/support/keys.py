"""Ed25519 keys, made as the manual makes them."""

import subprocess
from pathlib import Path
from typing import NamedTuple

from tests.support.programs import need_program


class KeyPair(NamedTuple):
    private: Path
    public: Path


def make_keys(folder, name, algorithm="ed25519"):
    pair, openssl = KeyPair(folder / f"{name}.pem", folder / f"{name}.pub"), need_program("openssl")
    subprocess.run([openssl, "genpkey", "-algorithm", algorithm, "-out", pair.private], check=True)
    subprocess.run([openssl, "pkey", "-in", pair.private, "-pubout", "-out", pair.public], check=True)
    return pair
