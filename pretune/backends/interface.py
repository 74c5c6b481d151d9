"""What a back end offers: libraries that list and build plans, and kernels for the steps of a rewrite."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, Generic, NamedTuple, TypeVar

from pretune.backends.program import ProgramSource
from pretune.backends.steps import KernelStep
from pretune.schema.errors import PlanError, PretuneError
from pretune.schema.plan import Plan
from pretune.schema.problem import Problem
from pretune.schema.record import Policy
from pretune.schema.target import Target

P = TypeVar("P")
Code = Mapping[str, bytes]  # compiled parts of a plan, each under a digest of all that it was compiled from
Compiling = list[Future[Any]]


class NoGpu(PretuneError):
    """There is no usable GPU. The message says what is missing."""


class Traits(NamedTuple):
    """What the library says of a plan. Verification may take determinism away, and never grants it."""

    deterministic: bool = True
    full_precision: bool = True


class Executable(ABC):
    """A built plan. Launches on one back end must not overlap on the host: they share handles and argument buffers."""

    workspace_bytes: int = 0
    compiled: bool = False  # building it compiles code, unless that is supplied
    library_compiled: bool = False  # and some of that is the library's, which a framework would compile too

    @abstractmethod
    def launch(self, pointers: Sequence[int], workspace: int, stream: int) -> None:
        """Queue the work, or raise PlanError. `workspace` is aligned to 256 bytes."""

    def launch_as_served(self, pointers: Sequence[int], workspace: int, stream: int) -> None:
        """What is timed. It differs for a plan that brings its own outputs, which `launch` has to copy."""
        self.launch(pointers, workspace, stream)

    def traits(self) -> Traits:
        return Traits()

    def code(self) -> Code:
        return {}


class CapturedGraph(ABC):
    """An executable's launch on fixed addresses, which is cheaper to make again than to make anew."""

    used = True  # since the latest sweep for unused ones

    @abstractmethod
    def launch(self, stream: int) -> None:
        """Queue the work on a stream that is not being captured, or raise PlanError."""

    @abstractmethod
    def close(self) -> None: ...


class Library(ABC, Generic[P]):
    """A source of one op's plans of one kind. It answers with nothing for a problem that it does not take."""

    @abstractmethod
    def heuristics(self, problem: P, policy: Policy) -> Iterable[Plan]:
        """What to run untimed, most promising first."""

    @abstractmethod
    def build(self, problem: P, plan: Any, code: Code) -> Executable:
        """Raises PlanError for a plan that cannot run the problem."""

    def listed(self, problem: P, workspace_limit: int) -> Iterable[Plan]:
        """Every plan that the library itself proposes."""
        return self.heuristics(problem, Policy(workspace_limit))

    def reaching(self, largest: P) -> Iterable[Plan]:
        """For a range: plans that are built for its largest size, and run the smaller ones too."""
        return ()

    def neighbours(self, problem: P, plan: Any) -> Iterable[Plan]:
        """Plans one knob away, the nearest first."""
        return ()

    def everything(self, problem: P) -> Iterable[Plan]:
        """A plan or a few for every engine or algorithm, proposed or not."""
        return ()

    def precompile(self, problem: P, plan: Any) -> Compiling:
        """Start compiling on other cores whatever `build` would have to compile."""
        return []

    def compiles(self, problem: P, plan: Any) -> bool:
        """Whether the library itself compiles code for this plan at run time."""
        return False

    def sources(self, problem: P, plan: Any) -> Sequence[ProgramSource]:
        """Those of the plan's programs that a range has to compile for each of its forms."""
        return ()


# For each kind of plan that runs an op, in the order in which their defaults are tried: what makes its library from a
# back end. That happens at its first plan, since bindings are slow to import, and one that fails leaves the others.
Libraries = Mapping[type, Callable[[Any], Library[Any]]]


class Backend(ABC):
    target: Target
    uuid: str | None = None
    driver: str
    memory_bytes = 0  # of a GPU

    def __init__(self, libraries_of: Callable[[str], Libraries]) -> None:
        self.libraries_of = libraries_of
        self._libraries: dict[tuple[str, type], Library[Any]] = {}

    def kinds_of_plan(self, problem: Problem) -> Iterable[type]:
        return self.libraries_of(problem.op).keys()

    def library(self, problem: Problem, kind: type) -> Library[Any]:
        """Raises PlanError if it cannot be loaded."""
        if (problem.op, kind) not in self._libraries:
            try:
                self._libraries[problem.op, kind] = self.libraries_of(problem.op)[kind](self)
            except (ImportError, NoGpu) as error:
                raise PlanError(str(error)) from error
        return self._libraries[problem.op, kind]

    def libraries(self, problem: Problem) -> list[Library[Any]]:
        return [self.library(problem, kind) for kind in self.kinds_of_plan(problem)]

    @abstractmethod
    def kernel(self, step: KernelStep, code: Code) -> Executable:
        """Build a step. It takes the pointers of `step.buffers`, in that order."""

    def precompile_kernel(self, step: KernelStep) -> Compiling:
        return []

    def for_any_size(self, code: Code | None = None) -> "Backend":
        """The same, with our kernels taking their sizes as arguments. It compiles those that `code` lacks."""
        return self

    def machine_code(self, sources: Iterable[ProgramSource]) -> Code:
        """Of a back end for any size: these kernels, compiled."""
        return {}

    def activate(self) -> None:  # noqa: B027
        """Make this the calling thread's device, unless the thread has a context of its own."""

    def has_whole_device(self, stream: int) -> bool:
        """Activate, and tell whether this thread's work on that stream may use all SMs, as plans were tuned to."""
        return True

    def relax(self) -> Any:  # noqa: B027
        """Let this thread allocate and load code while another captures a CUDA graph, until `restore`."""

    def restore(self, before: Any) -> None:  # noqa: B027
        """`before` is what `relax` gave."""

    @contextmanager
    def building(self) -> Iterator[None]:
        """Surrounds planning and building, from any thread and at any time, a graph capture included."""
        yield

    def can_capture(self, executable: Executable, pointers: Sequence[int], workspace: int) -> bool:
        """Whether a launch can be captured in a CUDA graph. Nothing runs, and a capture under way is not harmed."""
        return True

    def record(self, executable: Executable, pointers: Sequence[int], workspace: int) -> CapturedGraph | None:
        """Nothing runs. Gives None if now is a bad time. Raises MemoryError if memory is short, and PlanError if the
        launch cannot be recorded."""
        raise PlanError(f"{self.target.id} records no launches")

    def check(self) -> None:  # noqa: B027
        """Raise if the device can no longer run work."""
