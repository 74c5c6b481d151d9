"""Certificates from a throw-away authority, for Redis servers that speak TLS."""

import subprocess
from pathlib import Path
from typing import NamedTuple


class Certificates(NamedTuple):
    ca: Path
    cert: Path
    key: Path

    def config(self, *, client_certificates=False):
        """Lines for redis.conf."""
        return (
            f'tls-ca-cert-file "{self.ca}"',
            f'tls-cert-file "{self.cert}"',
            f'tls-key-file "{self.key}"',
            f"tls-auth-clients {'yes' if client_certificates else 'no'}",
            "tls-replication yes",
        )


def make_certificates(folder, name="IP:127.0.0.1"):
    folder.mkdir(parents=True, exist_ok=True)
    common = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2"
    for arguments in (
        "-subj /CN=test-ca -keyout ca.key -out ca.pem -addext keyUsage=critical,keyCertSign",
        "-subj /CN=test -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key"
        f" -addext basicConstraints=CA:FALSE -addext subjectAltName={name}",
    ):
        subprocess.run(f"{common} {arguments}".split(), cwd=folder, check=True, capture_output=True)
    return Certificates(folder / "ca.pem", folder / "cert.pem", folder / "key.pem")
