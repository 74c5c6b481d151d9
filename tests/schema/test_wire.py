import msgspec
import pytest

from pretune.schema import wire
from pretune.schema.errors import DamagedData, NewerVersion
from pretune.schema.plan import Composite, CublasLtPlan, Inner
from pretune.schema.record import Record
from tests.support.records import gemm, tuned

NESTED = Composite("pad", (), (Inner(gemm(), CublasLtPlan(66)),))
INNER = ("plans", 0, "plan", "inner", 0)


@pytest.mark.parametrize(
    ("path", "value", "error"),
    [
        ((*INNER, "plan", "kind"), "later", NewerVersion),
        ((*INNER, "plan", "later"), 1, NewerVersion),
        ((*INNER, "problem", "op"), "later", NewerVersion),
        ((*INNER, "problem", "epilogue"), "later", NewerVersion),
        (("baseline", "source"), "later", NewerVersion),
        ((*INNER, "plan", "kind"), 1, DamagedData),
        ((*INNER, "plan", "algorithm"), "one", DamagedData),
        ((*INNER, "problem", "m"), 0, DamagedData),
        (("baseline", "source"), None, DamagedData),
    ],
)
def test_an_unknown_name_is_newer_at_any_depth_and_a_wrong_value_is_damage(path, value, error):
    part = record = msgspec.to_builtins(tuned(gemm(), plans=[NESTED]).record)
    for step in path[:-1]:
        part = part[step]
    part[path[-1]] = value
    with pytest.raises(DamagedData) as raised:
        wire.unpack(wire.pack(record), Record, "record")
    assert raised.type is error
