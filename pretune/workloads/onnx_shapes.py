"""The shapes that ONNX's own inference leaves open, because the model computes them from constants and other shapes."""

from contextlib import suppress
from math import prod
from typing import Any

import numpy as np

from pretune.schema.tensor import Shape

SMALL = 1024  # a constant with more elements holds no shape
_ARITHMETIC = {
    *("Abs", "Add", "And", "Cast", "CastLike", "Ceil", "Clip", "Concat", "Constant", "ConstantOfShape", "Div", "Equal"),
    *("Expand", "Flatten", "Floor", "Gather", "Greater", "GreaterOrEqual", "Identity", "Less", "LessOrEqual", "Max"),
    *("Min", "Mod", "Mul", "Neg", "Not", "Or", "Pad", "Pow", "Range", "Reciprocal", "ReduceMax", "ReduceMin"),
    *("ReduceProd", "ReduceSum", "Reshape", "Round", "ScatterND", "Slice", "Split", "Sqrt", "Squeeze", "Sub", "Tile"),
    *("Transpose", "Unsqueeze", "Where"),
}


def fixed_tensors(model: Any) -> dict[str, tuple[int, Shape]]:
    """The element type and shape of each tensor that has a fixed one, in a model that has been through inference."""
    from onnx import helper

    graph = model.graph
    types = {tensor.name: tensor.type for tensor in (*graph.input, *graph.value_info, *graph.output)}
    types |= {each.name: helper.make_tensor_type_proto(each.data_type, each.dims) for each in graph.initializer}
    if any(_shape(types.get(name)) is None for node in graph.node for name in node.output if name):
        # Weights that were emptied, or that lie in other files, have no values.
        values = {each.name: each for each in graph.initializer if prod(each.dims) <= SMALL and not each.data_location}
        opsets = {each.domain.removeprefix("ai.onnx") and each.domain: each.version for each in model.opset_import}
        for node in graph.node:
            with suppress(Exception):  # ONNX raises unrelated classes; the node's outputs then stay unknown
                _work_out(node, types, values, opsets, model)
    shapes = {name: _shape(kind) for name, kind in types.items()}
    return {name: (types[name].tensor_type.elem_type, shape) for name, shape in shapes.items() if shape is not None}


def _work_out(node: Any, types: dict[str, Any], values: dict[str, Any], opsets: dict[str, int], model: Any) -> None:
    """Add the types of a node's outputs, and their values if they are small and follow from constants."""
    from onnx import defs, helper, numpy_helper, shape_inference
    from onnx.reference import ReferenceEvaluator

    inputs, outputs = ([name for name in names if name] for names in (node.input, node.output))
    if any(_shape(types.get(name)) is None for name in outputs):
        schema = defs.get_schema(node.op_type, opsets[node.domain], node.domain)
        known = {name: values[name] for name in inputs if name in values}
        given = {name: types[name] for name in inputs}
        inferred = shape_inference.infer_node_outputs(schema, node, given, known, None, model.opset_import)
        types |= {name: kind for name, kind in inferred.items() if _shape(types.get(name)) is None}
    if node.op_type in ("Shape", "Size") and (shape := _shape(types[inputs[0]])) is not None:
        ends = {attribute.name: attribute.i for attribute in node.attribute}
        sizes = shape[ends.get("start") : ends.get("end")] if node.op_type == "Shape" else prod(shape)
        values[outputs[0]] = numpy_helper.from_array(np.array(sizes, np.int64), outputs[0])
    elif node.op_type in _ARITHMETIC and all(name in values for name in inputs):
        if any(attribute.t.data_location for attribute in node.attribute):  # its value lies in another file
            return
        if all((shape := _shape(types[name])) is not None and prod(shape) <= SMALL for name in outputs):
            arrays = {name: numpy_helper.to_array(values[name]) for name in inputs}
            read, written = (
                [helper.make_value_info(name, types[name]) for name in names] for names in (arrays, outputs)
            )
            alone = helper.make_graph([node], "node", read, written)  # a bare node would be run at the latest opset
            with np.errstate(all="ignore"):
                results = ReferenceEvaluator(alone, opsets=opsets).run(outputs, arrays)
            for name, result in zip(outputs, results, strict=True):
                values[name] = numpy_helper.from_array(np.asarray(result), name)


def _shape(kind: Any) -> Shape | None:
    if kind is None or not kind.tensor_type.HasField("shape"):
        return None
    dims = kind.tensor_type.shape.dim
    fixed = all(dim.HasField("dim_value") and dim.dim_value >= 0 for dim in dims)
    return tuple(dim.dim_value for dim in dims) if fixed else None
