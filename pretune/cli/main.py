"""The `pretune` command: the table of commands, and how errors become exit statuses."""

import importlib
import sys
from typing import Annotated, Any, NamedTuple, NoReturn

import typer

from pretune import __version__
from pretune.schema.errors import BadInput, PretuneError


class Command(NamedTuple):
    function: str  # module:function, under pretune.cli
    summary: str
    passes_on: bool = False  # what follows its first argument belongs to another program


COMMANDS = {
    "try": Command("trial:try_", "Find what a PyTorch program gains, in one start of it.", passes_on=True),
    "tune": Command("tune:tune", "Tune a workload on this machine, and show what it gained."),
    "run": Command("run:run", "Run a PyTorch program with the tuned plans.", passes_on=True),
    "compare": Command("compare:compare", "Measure a PyTorch program with and without them.", passes_on=True),
    "problems": Command("problems:problems", "Print a workload's distinct problems as JSON Lines."),
    "lookup": Command("lookup:lookup", "Show what the cache holds for each problem."),
    "explain": Command("explain:explain", "Show each problem's plans, rejections and roofline."),
    "report": Command("report:report", "Write what tuning gained as a page, CSV or JSON."),
    "export": Command("snapshots:export", "Write plans to a file."),
    "import": Command("snapshots:import_", "Load plans from a snapshot."),
    "target": Command("target:target", "Print this machine's target id."),
    "worker": Command("worker:worker", "Serve the fleet's jobs with this machine's GPUs."),
    "submit": Command("submit:submit", "Queue problems for the fleet."),
    "status": Command("status:status", "Show each target's workers, jobs, plans and misses."),
    "cancel": Command("cancel:cancel", "Take queued jobs off the queue."),
    "verify": Command("verify:verify", "Check stored plans again on this GPU."),
    "ban": Command("upkeep:ban", "Bar a plan for good."),
    "forget": Command("forget:forget", "Remove records, or a whole target."),
    "metrics": Command("metrics:metrics", "Serve the fleet's figures to Prometheus and KEDA."),
}


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"pretune {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Tune GPU operators, from convolutions and GEMMs to norms, once for a whole fleet."""


def build_app(chosen: str | None) -> typer.Typer:
    """Only the chosen command's module is imported. The others are there to be listed."""
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_root)
    for name, command in COMMANDS.items():
        module, _, attribute = command.function.partition(":")
        function = getattr(importlib.import_module(f"pretune.cli.{module}"), attribute) if name == chosen else _root
        context: dict[str, Any] = {"allow_interspersed_args": not command.passes_on, "max_content_width": 120}
        app.command(name, short_help=command.summary, context_settings=context)(function)
    return app


def main() -> None:
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # users' names, in any locale
    chosen = next((word for word in sys.argv[1:] if not word.startswith("-")), None)
    try:
        build_app(chosen)(prog_name="pretune")
    except BadInput as error:
        _fail(2, str(error))
    except (PretuneError, OSError) as error:
        _fail(1, str(error))
    except Exception as error:
        from redis import RedisError

        from pretune.jobs.fleet import describe_redis_error

        if not isinstance(error, RedisError):
            raise
        _fail(1, describe_redis_error(error))
    except KeyboardInterrupt:
        sys.exit(130)


def _fail(status: int, message: str) -> NoReturn:
    print(f"pretune: {message}", file=sys.stderr)
    sys.exit(status)
