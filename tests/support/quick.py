"""The rule behind `pytest --quick`. A new file or folder joins by itself, and a growing file adds no time."""

from collections import defaultdict

TESTS_PER_FILE = 5
# These start pretune's own processes, a browser, a cluster or a build.
SLOW_FIXTURES = {"lab", "python", "browser", "cluster", "host", "image", "repository"}


def is_slow(item):
    return bool(item.get_closest_marker("slow") or SLOW_FIXTURES.intersection(item.fixturenames))


def quick_subset(items):
    """The first case of each file's first tests that are not slow. A folder with none keeps its first test."""
    firsts, by_file = {}, defaultdict(dict)
    for item in items:
        if not item.get_closest_marker("gpu"):
            firsts.setdefault(item.path.parent, item)
            if not is_slow(item) and len(by_file[item.path]) < TESTS_PER_FILE:
                by_file[item.path].setdefault(item.originalname, item)
    chosen = [item for tests in by_file.values() for item in tests.values()]
    reached = {item.path.parent for item in chosen}
    return chosen + [item for folder, item in firsts.items() if folder not in reached]
