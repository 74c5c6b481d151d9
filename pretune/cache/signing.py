"""Ed25519 signatures on records.

A signature covers every field of a record as it is stored, and a list of its plans' digests. A record is still signed
when plans have been taken out, so a ban needs no key. Code is covered through the digests that the plans hold.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec import Raw, msgpack

from pretune.cache.stored import Pieces
from pretune.schema import wire
from pretune.schema.errors import BadInput, DamagedData
from pretune.settings import Settings

if TYPE_CHECKING:  # the library is imported only where there are keys
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

SIGNING, TRUSTED = "PRETUNE_SIGNING_KEY_FILE", "PRETUNE_TRUSTED_KEYS_FILE"
MAX_FILE_BYTES = 1 << 20

_PURPOSE = b"pretune record signature 1\0"  # so that nothing else signed with the key passes for a record
_PEM = re.compile(rb"-----BEGIN [A-Z0-9 ]+-----[^-]*-----END [A-Z0-9 ]+-----")


class _Signature(msgspec.Struct, frozen=True):
    key: bytes  # the signer's public key
    plans: list[bytes]  # the SHA-256 of each entry of `plans`
    value: bytes


class Keyring:
    """The key that signs what is stored, and the keys of which one must have signed what is read. Each is optional."""

    def __init__(self, signing_key: Path | None = None, trusted_keys: Path | None = None) -> None:
        files = {SIGNING: signing_key, TRUSTED: trusted_keys}
        # For a worker. One that cannot sign would distrust its own results.
        self.environment = {name: str(path) for name, path in files.items() if path and signing_key}
        self._private = _private_key(signing_key) if signing_key else None
        self._trusted = {key.public_bytes_raw(): key for key in _public_keys(trusted_keys)} if trusted_keys else {}
        if self._private and self._trusted and self._private.public_key().public_bytes_raw() not in self._trusted:
            raise BadInput(f"{TRUSTED} lacks the public half of {SIGNING}, so what is signed would not be trusted")

    @classmethod
    def to_read(cls, settings: Settings) -> Keyring:
        return cls(None, settings.trusted_keys)

    @classmethod
    def to_write(cls, settings: Settings) -> Keyring:
        return cls(settings.signing_key, settings.trusted_keys)

    def sign(self, data: bytes) -> bytes:
        """The stored record with this key's signature in place of any other; unchanged if there is no key."""
        if self._private is None:
            return data
        fields, plans = Pieces.of(data)
        fields.pop("signature", None)
        digests = _digests(plans)
        value = self._private.sign(_message(fields, digests))
        signature = _Signature(self._private.public_key().public_bytes_raw(), digests, value)
        return Pieces(fields | {"signature": Raw(msgpack.encode(signature, order="sorted"))}, plans).pack()

    def would_unsign(self, data: bytes) -> bool:
        return self._private is None and is_signed(data)

    def objection(self, data: bytes) -> str | None:
        """Why a readable record is not to be used. With no trusted keys there is never a reason."""
        return self._objection(data, self._trusted) if self._trusted else None

    def vouches(self, data: bytes) -> bool:
        """Whether a record's contents may be stored anew with this key: that says no more than has been said of them,
        and with no key it takes no signature away."""
        if self._private is None:
            return not is_signed(data)
        own = self._private.public_key()
        return self._objection(data, self._trusted or {own.public_bytes_raw(): own}) is None

    def _objection(self, data: bytes, trusted: dict[bytes, Ed25519PublicKey]) -> str | None:
        from cryptography.exceptions import InvalidSignature

        fields, plans = Pieces.of(data)
        if "signature" not in fields:
            return "the record is not signed; `pretune verify --sign` signs it"
        try:
            signature = wire.decode(fields.pop("signature"), _Signature, "signature")
            if signature.key not in trusted:
                return f"the record is signed by a key that {TRUSTED} does not list"
            trusted[signature.key].verify(signature.value, _message(fields, signature.plans))
        except (InvalidSignature, DamagedData):
            return "the record has changed since it was signed"
        signed = iter(signature.plans)  # each search goes on from the last, so the order must hold too
        return None if all(digest in signed for digest in _digests(plans)) else "its plans are not those signed"


NO_KEYS = Keyring()


def is_signed(data: bytes) -> bool:
    return "signature" in Pieces.of(data).fields


def _digests(plans: Iterable[Raw]) -> list[bytes]:
    return [hashlib.sha256(entry).digest() for entry in plans]


def _message(fields: dict[str, Raw], digests: list[bytes]) -> bytes:
    return _PURPOSE + msgpack.encode(fields | {"plans": digests}, order="sorted")


def _private_key(path: Path) -> Ed25519PrivateKey:
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import load_pem_private_key

    blocks = [block for block in _blocks(path, SIGNING) if b"PRIVATE KEY" in block]
    try:
        key = load_pem_private_key(blocks[0], password=None) if len(blocks) == 1 else None
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise BadInput(
            f"{SIGNING} must hold one Ed25519 private key in PEM with no passphrase, as"
            " `openssl genpkey -algorithm ed25519` writes it"
        )
    return key


def _public_keys(path: Path) -> list[Ed25519PublicKey]:
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
    from cryptography.hazmat.primitives.serialization import load_pem_public_key

    keys = []
    for number, block in enumerate(_blocks(path, TRUSTED), 1):
        try:
            key = load_pem_public_key(block)
        except (ValueError, UnsupportedAlgorithm):
            key = None
        if not isinstance(key, Ed25519PublicKey):
            raise BadInput(
                f"entry {number} of {TRUSTED} is not an Ed25519 public key, as `openssl pkey -pubout` writes it"
            )
        keys.append(key)
    return keys


def _blocks(path: Path, variable: str) -> list[bytes]:
    # No message has the file's name: a key is easily put where that should be.
    try:
        with path.open("rb") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise BadInput(f"cannot read the file named by {variable}: {error.strerror}") from None
    if len(text) > MAX_FILE_BYTES:
        raise BadInput(f"the file named by {variable} has more than {MAX_FILE_BYTES} bytes")
    blocks: list[bytes] = _PEM.findall(text)
    if not blocks or len(blocks) != text.count(b"BEGIN "):
        raise BadInput(f"the file named by {variable} must hold whole keys in PEM, each from -----BEGIN to -----END")
    return [b"\n".join(filter(None, map(bytes.strip, block.splitlines()))) for block in blocks]
