"""Made-up records, for tests of what stores and shows them."""

import msgspec

from pretune.schema import wire
from pretune.schema.gemm import Gemm
from pretune.schema.plan import NumpyPlan
from pretune.schema.pool import Pool
from pretune.schema.record import Baseline, Evidence, Ranked, Record, Tuned
from pretune.schema.wire import attachment_digest

H200 = "h200-sm90x132-cu13-cudnn9.19.0-lt13.1.0"
H200_UPGRADED = "h200-sm90x132-cu13-cudnn9.20.0-lt13.1.0"
BASELINE = Baseline("pytorch", "2.11.0", 20.0, 21.0)
LATER_ENVELOPE = msgspec.msgpack.encode([2, "of any shape"])
LATER_PLAN = {"kind": "hologram", "depth": 3}


def gemm(m=8):
    return Gemm(dtype="f32", m=m, n=16, k=32)


def pool(size=8):
    return Pool(dtype="f32", mode="max", input=(1, 2, size, size), window=2)


def tuned(
    problem, target="cpu", plans=("fast", "slow"), time_us=10.0, attachment=None, baseline=BASELINE, effort="standard"
):
    """A result whose plans are NumPy's of those names, or those given. The attachment is the first plan's."""
    attachments = {attachment_digest(attachment): attachment} if attachment else {}
    ranked = tuple(
        Ranked(
            NumpyPlan(plan) if isinstance(plan, str) else plan,
            time_us + place,
            time_us + place + 1,
            workspace_bytes=0,
            deterministic=True,
            capturable=True,
            full_precision=True,
            contained=True,
            attachment=next(iter(attachments), None) if place == 0 else None,
        )
        for place, plan in enumerate(plans)
    )
    evidence = Evidence(effort, 3, {"slow": 1}, 0.5, 1 << 30, "none", "0.1.0", 1_700_000_000)
    return Tuned(Record(problem, target, ranked[-1].plan, 20.0, 21.0, ranked, evidence, baseline=baseline), attachments)


def with_later_plan(record):
    """The record as a later release might store it: with a plan and a field that this one does not know."""
    fields = msgspec.to_builtins(record)
    return wire.pack(fields | {"plans": [fields["plans"][0] | {"plan": LATER_PLAN}, *fields["plans"]], "mood": "calm"})
