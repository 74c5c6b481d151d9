"""The exceptions and the warning that callers may want to tell apart."""


class PretuneError(Exception):
    """Work that could not be done. Commands exit with status 1."""


class BadInput(PretuneError, ValueError):
    """Something that the user has to correct. Commands exit with status 2."""


class ProblemError(BadInput):
    """A problem with a missing, unknown or impossible field."""

    def __init__(self, field: str, reason: str) -> None:
        super().__init__(field, reason)
        self.field = field
        self.reason = reason

    def __str__(self) -> str:
        return f"field {self.field!r}: {self.reason}"


class UnknownChoice(ProblemError):
    """A field's value that is not among its choices."""


class DamagedData(BadInput):
    """Stored or queued bytes that are not what they should be."""


class NewerVersion(DamagedData):
    """Bytes in a format that only a later release reads."""


class PlanError(PretuneError):
    """A plan that cannot be built or launched, or a problem that has none."""


class CacheWarning(RuntimeWarning):
    """The runtime carries on with heuristics, because the cache could not serve it."""
