"""The names of the cache's keys in Redis. docs/formats.md describes what each holds.

Records and misses lie on two shelves. Readers of format 1 harm or refuse what they do not know, so they are left alone
with the first, and every later op goes on the second. Its keys fall under the same ACL patterns.
"""

from typing import Literal

from pretune.schema.problem import Problem

Shelf = Literal[1, 2]
SHELVES: tuple[Shelf, ...] = (2, 1)  # in the order of reading

TARGETS = "pretune:targets"
LATER_TARGETS = "pretune:plans:2:targets"  # outlasts a format 1 `forget` of the target
WORKERS_SEEN = "pretune:targets:seen"
ATTACHMENT = "pretune:attachment:"  # followed by a digest
ATTACHMENT_USES = "pretune:attachment-uses"

# Runtimes may write the keys under pretune:noted:, so whoever reads those checks what it finds. All are sorted sets,
# so that no runtime can put a key of another type in their place.
RUNTIMES_SEEN = "pretune:noted:targets"


def shelf_of(problem: Problem) -> Shelf:
    return 1 if problem.since_format == 1 else 2


def _on(shelf: Shelf, target_id: str) -> str:
    return target_id if shelf == 1 else f"{shelf}:{target_id}"


def plans(target_id: str, shelf: Shelf = 1) -> str:
    return f"pretune:plans:{_on(shelf, target_id)}"


def bans(target_id: str) -> str:
    return f"pretune:bans:{target_id}"


def attached(target_id: str, shelf: Shelf = 1) -> str:
    return f"pretune:attached:{_on(shelf, target_id)}"


def baseline_mark(target_id: str) -> str:
    """A record with a baseline holds this as it holds an attachment, so that format 1's writers too keep the count."""
    return f"baseline:{target_id}"


def misses(target_id: str, shelf: Shelf = 1) -> str:
    return f"pretune:noted:misses:{_on(shelf, target_id)}"


def counts(target_id: str) -> str:
    return f"pretune:noted:counts:{target_id}"
