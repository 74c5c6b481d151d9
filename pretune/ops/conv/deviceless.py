"""cuDNN's heuristics for a GPU that is not here, from the device properties that its workers published."""

from contextlib import suppress

from pretune.backends.interface import NoGpu
from pretune.schema.conv import Conv
from pretune.schema.plan import Plan
from pretune.schema.target import TargetInfo


def heuristics(problem: Conv, info: TargetInfo) -> list[Plan]:
    """Mode A's plans, then FALLBACK's. With no NVIDIA driver, cuDNN leaves out the engines that it has to compile."""
    if info.device_properties is None:
        raise NoGpu(f"no worker has published cuDNN's device properties for {info.target.id}")
    try:
        from pretune.backends.cuda import libraries

        version = libraries.frontend_version()
        from pretune.backends.cuda.cudnn import ERRORS, bindings
        from pretune.ops.conv.cudnn import graph as conv_graph
    except ImportError as error:
        raise NoGpu(
            f"cuDNN's bindings are missing ({error}); install pretune with its cuda12 or cuda13 extra"
        ) from None
    if version != info.target.cudnn:
        raise NoGpu(f"this machine has cuDNN {version}, and the target has {info.target.cudnn}")
    plans: list[Plan] = []
    with suppress(*ERRORS):
        device = bindings.create_device_properties(info.device_properties)
        graph = conv_graph.operation_graph(problem, device_property=device, sm_count=problem.sm_count)
        for mode in ("A", "FALLBACK"):
            for index, plan in conv_graph.proposed(graph, mode):
                conv_graph.bar_imprecise(graph, problem)
                with suppress(*ERRORS):
                    if not conv_graph.is_compiled(graph, index):
                        graph.build_plan_at_index(index)
                    plans.append(plan)
    return list(dict.fromkeys(plans))
