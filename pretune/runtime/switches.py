"""PRETUNE_DISABLE: the problems for which the cache is ignored."""

import re
import warnings

from pretune.schema.errors import CacheWarning
from pretune.schema.problem import OPS, Problem, problem_key

_EVERYTHING = {"1", "all", "true", "yes", "on"}
_NOTHING = {"0", "none", "false", "no", "off"}


class Disabled:
    """A list, split by commas or spaces, of `all`, ops such as `conv`, and keys or their first hex digits."""

    def __init__(self, text: str) -> None:
        words = set(re.findall(r"[^\s,;'\"]+", text.lower())) - _NOTHING
        self._ops = words & OPS.keys()
        self._prefixes = tuple(word for word in words - _EVERYTHING if re.fullmatch(r"[0-9a-f]{2,32}", word))
        unknown = words - _EVERYTHING - self._ops - set(self._prefixes)
        # Whoever sets this suspects a plan, so a word that makes no sense must not leave that plan in use.
        self.everything = bool(words & _EVERYTHING or unknown)
        if unknown:
            wanted = f"all, {', '.join(OPS)} or at least 2 hex digits of a key"
            message = f"pretune: PRETUNE_DISABLE holds {min(unknown)[:40]!r}, which is not {wanted}. Disabling all."
            warnings.warn(message, CacheWarning, stacklevel=2)

    def covers(self, problem: Problem) -> bool:
        if self.everything or problem.op in self._ops:
            return True
        return bool(self._prefixes) and problem_key(problem).startswith(self._prefixes)
