"""The names of the cache's keys in Redis. docs/formats.md describes what each holds."""

TARGETS = "pretune:targets"
WORKERS_SEEN = "pretune:targets:seen"
ATTACHMENT = "pretune:attachment:"  # followed by a digest
ATTACHMENT_USES = "pretune:attachment-uses"
CELERY = "pretune:celery:"  # before each of Celery's keys

# Runtimes may write the keys under pretune:noted:, so whoever reads those checks what it finds. All are sorted sets,
# so that no runtime can put a key of another type in their place.
RUNTIMES_SEEN = "pretune:noted:targets"
LAST_USED = "pretune:noted:used"  # by a command


def plans(target_id: str) -> str:
    return f"pretune:plans:{target_id}"


def unmigrated_plans(target_id: str) -> str:
    """Records that migration.py has yet to move. A runtime may not migrate, so it looks here too."""
    return f"pretune:plans:2:{target_id}"


def bans(target_id: str) -> str:
    return f"pretune:bans:{target_id}"


def attached(target_id: str) -> str:
    return f"pretune:attached:{target_id}"


def baseline_mark(target_id: str) -> str:
    """A record with a baseline holds this as it holds an attachment, so that ATTACHMENT_USES counts such records."""
    return f"baseline:{target_id}"


def misses(target_id: str) -> str:
    return f"pretune:noted:misses:{target_id}"


def counts(target_id: str) -> str:
    return f"pretune:noted:counts:{target_id}"


def celery_queue(name: str) -> list[str]:
    """All the keys that Celery makes for a queue."""
    return [CELERY + kind + name for kind in ("", "_kombu.binding.", "_kombu.binding_permanent.")]
