"""The name of a compiled cuDNN plan in an attachment."""

import hashlib
import zlib

import msgspec

from pretune.schema.conv import Conv
from pretune.schema.plan import CudnnPlan
from pretune.schema.target import Target


def code_digest(frontend: str, target: Target, problem: Conv, plan: CudnnPlan) -> str:
    """Of an envelope of format 1, whatever format is now written, or a new one would orphan all stored code."""
    body = msgspec.msgpack.encode((frontend, target, problem, plan), order="sorted")
    return hashlib.sha256(msgspec.msgpack.encode((1, zlib.crc32(body), body))).hexdigest()[:32]
