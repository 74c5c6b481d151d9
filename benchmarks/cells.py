"""Turn saved runs into the cells of a Markdown table."""

from fnmatch import fnmatch

from benchmarks.saving import load


def number(value):
    """Three significant digits, or the whole number."""
    if isinstance(value, int) or value >= 100:
        return f"{round(value):,}"
    return str(float(f"{value:.3g}"))


def find(value, keys):
    """The values under those keys. A list gives all its items', unless the key is an index."""
    if isinstance(value, list):
        if keys and keys[0].isdigit():
            return find(value[int(keys[0])], keys[1:])
        return [found for each in value for found in find(each, keys)]
    if not keys:
        return [value]
    return find(value[keys[0]], keys[1:]) if keys[0] in value else []


class Case:
    """The figures of a case's runs. A path such as "all.enabled.warm" names one figure in each."""

    def __init__(self, figures):
        self.figures = figures

    def values(self, path):
        return find(self.figures, path.split("."))

    def cell(self, *paths):
        """Each path's figure, or its least and most if the runs differ. Empty if it was not measured."""
        spans = ((number(min(found)), number(max(found))) for found in map(self.values, paths) if found)
        return " / ".join(least if least == most else f"{least} to {most}" for least, most in spans)

    def cells(self, *paths):
        return [self.cell(*path.split(" / ")) for path in paths]

    def part(self, path):
        return Case(self.values(path))

    def problems(self, pattern):
        return Case([each for each in self.values("each") if fnmatch(each["name"] or "", pattern)])


class Results:
    """Called with a benchmark and a case. It remembers which runs a table used, to say where they were measured."""

    def __init__(self):
        self.runs = []

    def __call__(self, benchmark, case):
        runs = [run for run in load(benchmark) if run["case"] == case]
        if not runs:
            raise LookupError(f"benchmarks/results/{benchmark}.json has no run of {case}")
        self.runs += runs
        return Case([run["figures"] for run in runs])

    def gpu(self):
        """Of the case that was read last."""
        return machine(self.runs[-1])

    def origin(self):
        places = dict.fromkeys(f"{machine(run)}, commit {run['commit']}" for run in self.runs)
        return f"*{'; '.join(places)}.*"


def machine(run):
    return run["gpu"].partition("-")[0].upper() if run["gpu"] else f"{run['cores']} CPU cores"


def markdown(make_rows):
    """The table of a function that yields its header and then its rows."""
    header, *rows = make_rows(results := Results())
    for row in rows:
        if len(row) != len(header) or not any(row[1:]):
            raise LookupError(f"the table {make_rows.__name__} lacks figures for {row[0]}")
    lines = (
        "|" + "".join(f" {cell} |" if cell else " |" for cell in row) for row in (header, ["---"] * len(header), *rows)
    )
    return "\n".join(lines) + f"\n\n{results.origin()}\n"
