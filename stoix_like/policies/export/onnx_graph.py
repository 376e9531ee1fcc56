"""Translates a JAX function into an ONNX graph that accepts any batch size.

It covers the operations that networks are made of. jax2onnx covers more, but needs an older Orbax
than we do. Integers are int64 in the graph, as ONNX's own indices are.
"""

import string
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from jax.extend.core import Literal
from onnx import helper, numpy_helper

from stoix_like.core.errors import UsageError
from stoix_like.policies.export.exports import PRODUCER

OPSET, IR_VERSION = 18, 8

_DIRECT = {
    **{name: name.title() for name in ("add", "sub", "mul", "div", "max", "min", "pow", "neg")},
    **{name: name.title() for name in ("abs", "exp", "log", "sqrt", "erf", "sin", "cos", "sign")},
    **{name: name.title() for name in ("tanh", "and", "or", "not", "round", "floor")},
    **{"eq": "Equal", "gt": "Greater", "lt": "Less", "ge": "GreaterOrEqual", "le": "LessOrEqual"},
    **{"logistic": "Sigmoid", "stop_gradient": "Identity", "copy": "Identity"},
}
_REDUCTIONS = {"reduce_sum": "ReduceSum", "reduce_max": "ReduceMax", "reduce_min": "ReduceMin"}
_CALLS = ("jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint")


def translate(
    function: Callable, inputs: Mapping[str, Any], about: str, kinds: Mapping[str, Any] = {}
) -> onnx.ModelProto:
    """Traces a function, and returns it as a checked ONNX model.

    Args:
        function: From a dictionary of arrays [batch, ...] to another.
        inputs: The shapes and dtypes of its inputs, whose first axis is the symbol `batch`.
        about: The model's description.
        kinds: By name, the spaces of outputs. Each gets its space's dtype and keeps to its bounds.
    """
    traced, outputs = jax.make_jaxpr(function, return_shape=True)(inputs)
    graph = _Graph(next(iter(inputs)))
    results = graph.run(traced, sorted(inputs))
    for name, result in zip(sorted(outputs), results, strict=True):
        result = graph.within(result, kinds[name]) if name in kinds else result
        graph.nodes.append(helper.make_node("Identity", [result], [name]))

    def type_of(name: str, array: Any) -> int:
        return _exact_type(kinds[name].dtype) if name in kinds else _type(array.dtype)

    def declared(arrays: Mapping[str, Any]) -> list[onnx.ValueInfoProto]:
        return [
            helper.make_tensor_value_info(name, type_of(name, x), ["batch", *x.shape[1:]])
            for name, x in sorted(arrays.items(), key=lambda item: "memory" in item[0])
        ]

    signature = declared(inputs), declared(outputs)
    body = helper.make_graph(graph.nodes, "policy", *signature, graph.values)
    opsets = [helper.make_opsetid("", OPSET)]
    model = helper.make_model(body, opset_imports=opsets, doc_string=about)
    model.ir_version, model.producer_name = IR_VERSION, PRODUCER
    onnx.checker.check_model(model, full_check=True)
    return model


class _Graph:
    """An ONNX graph under construction, in which each value is referred to by its name.

    A method `_NAME(equation, *inputs)` translates the JAX primitive NAME.
    """

    def __init__(self, batched_input: str) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.values: list[onnx.TensorProto] = []
        self.batch = self.op("Shape", batched_input, end=1)

    def run(self, program: Any, inputs: Sequence[str]) -> list[str]:
        """Adds the nodes of a jaxpr, and returns its outputs."""
        jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
        names = dict(zip(jaxpr.invars, inputs, strict=True))
        constant = dict(zip(jaxpr.constvars, constants, strict=True))

        def name_of(x: Any) -> str:
            dtype = x.aval.dtype
            if isinstance(x, Literal):
                return self.constant(x.val, dtype)
            if x not in names:
                names[x] = self.constant(constant[x], dtype)
            return names[x]

        for equation in jaxpr.eqns:
            results = self.apply(equation, *map(name_of, equation.invars))
            results = [results] if isinstance(results, str) else results
            names.update(zip(equation.outvars, results, strict=True))
        return list(map(name_of, jaxpr.outvars))

    def apply(self, equation: Any, *inputs: str) -> str | list[str]:
        """Adds the nodes of one equation of a jaxpr, and returns its outputs."""
        name, params = equation.primitive.name, equation.params
        if name in _CALLS:
            return self.run(params.get("jaxpr") or params["call_jaxpr"], inputs)
        if name in _DIRECT:
            return self.op(_DIRECT[name], *inputs)
        if name in _REDUCTIONS:
            axes = self.indices(params["axes"])
            return self.op(_REDUCTIONS[name], *inputs, axes, keepdims=0, noop_with_empty_axes=1)
        if not hasattr(self, f"_{name}"):
            raise UsageError(f"format=onnx cannot translate the network's operation '{name}'.")
        return getattr(self, f"_{name}")(equation, *inputs)

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        """Adds one ONNX operator, and returns its output."""
        name = f"{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def constant(self, value: Any, dtype: Any = np.float32) -> str:
        """Adds a constant array."""
        array = np.asarray(value).astype(helper.tensor_dtype_to_np_dtype(_type(dtype)))
        self.values.append(numpy_helper.from_array(array, f"constant_{len(self.values)}"))
        return self.values[-1].name

    def within(self, x: str, space: Any) -> str:
        """Casts to a space's dtype. Bounds that float32 has rounded are applied again, exactly."""
        if hasattr(space, "low") and space.dtype != "float32":
            wide = np.int64 if space.low.dtype.kind in "iu" else np.float64
            most = np.iinfo(np.int64).max if space.dtype == "uint64" else None
            low, high = (
                self.constant(np.clip(b, None, most), wide) for b in (space.low, space.high)
            )
            x = self.op("Min", self.op("Max", self.op("Cast", x, to=_type(wide)), low), high)
        return self.op("Cast", x, to=_exact_type(space.dtype))

    def indices(self, values: Sequence[int]) -> str:
        """Adds a constant vector of int64."""
        return self.constant(list(values), np.int64)

    def shape(self, sizes: Sequence[Any]) -> str:
        """Adds a vector of sizes, each of which is a number or a multiple of the batch size."""
        if all(isinstance(size, int) for size in sizes):
            return self.indices(sizes)
        parts = [
            self.indices([size])
            if isinstance(size, int)
            else self.op("Mul", self.batch, self.indices([size // _batch_of(size)]))
            for size in sizes
        ]
        return self.op("Concat", *parts, axis=0)

    def _reshape(self, equation: Any, x: str) -> str:
        return self.op("Reshape", x, self.shape(equation.outvars[0].aval.shape), allowzero=1)

    _squeeze = _reshape

    def _broadcast_in_dim(self, equation: Any, x: str) -> str:
        shape, axes = equation.outvars[0].aval.shape, equation.params["broadcast_dimensions"]
        if new := [axis for axis in range(len(shape)) if axis not in axes]:
            x = self.op("Unsqueeze", x, self.indices(new))
        return self.op("Expand", x, self.shape(shape))

    def _transpose(self, equation: Any, x: str) -> str:
        return self.op("Transpose", x, perm=list(map(int, equation.params["permutation"])))

    def _concatenate(self, equation: Any, *parts: str) -> str:
        return self.op("Concat", *parts, axis=equation.params["dimension"])

    def _slice(self, equation: Any, x: str) -> str:
        params = equation.params
        starts, ends = params["start_indices"], params["limit_indices"]
        axes, strides = range(len(starts)), params["strides"] or [1] * len(starts)
        return self.op("Slice", x, *map(self.shape, (starts, ends, list(axes), strides)))

    def _split(self, equation: Any, x: str) -> list[str]:
        edges, axis = np.cumsum([0, *equation.params["sizes"]]), [equation.params["axis"]]
        bounds = (([edges[i]], [edges[i + 1]], axis) for i in range(len(edges) - 1))
        return [self.op("Slice", x, *map(self.indices, three)) for three in bounds]

    def _gather(self, equation: Any, x: str, where: str) -> str:
        """Translates a gather that is a single slice, or a look-up along one axis."""
        layout, sizes = equation.params["dimension_numbers"], equation.params["slice_sizes"]
        source, indices = (each.aval for each in equation.invars)
        axes, rank = layout.start_index_map, indices.ndim - 1
        if not rank:
            ends = self.op("Add", where, self.shape([sizes[axis] for axis in axes]))
            sliced = self.op("Slice", x, where, ends, self.indices(axes))
            return self._reshape(equation, sliced)
        whole = (*source.shape[: axes[0]], 1, *source.shape[axes[0] + 1 :])
        kept = [i + rank * (i >= axes[0]) for i in range(source.ndim - 1)]
        if (len(axes), tuple(sizes), list(layout.offset_dims)) != (1, whole, kept):
            raise UsageError("format=onnx cannot translate indexing along several axes at once.")
        return self.op("Gather", x, self.op("Squeeze", where, self.indices([-1])), axis=axes[0])

    def _convert_element_type(self, equation: Any, x: str) -> str:
        return self.op("Cast", x, to=_type(equation.params["new_dtype"]))

    def _select_n(self, equation: Any, which: str, otherwise: str, chosen: str) -> str:
        return self.op("Where", which, chosen, otherwise)

    def _reduce_or(self, equation: Any, x: str) -> str:
        counts, axes = self.op("Cast", x, to=_type(np.int64)), self.indices(equation.params["axes"])
        return self.op("Cast", self.op("ReduceSum", counts, axes, keepdims=0), to=_type(bool))

    def _argmax(self, equation: Any, x: str) -> str:
        return self.op("ArgMax", x, axis=equation.params["axes"][0], keepdims=0)

    def _ne(self, equation: Any, a: str, b: str) -> str:
        return self.op("Not", self.op("Equal", a, b))

    def _rsqrt(self, equation: Any, x: str) -> str:
        return self.op("Reciprocal", self.op("Sqrt", x))

    def _square(self, equation: Any, x: str) -> str:
        return self.op("Mul", x, x)

    def _integer_pow(self, equation: Any, x: str) -> str:
        return self.op("Pow", x, self.constant(equation.params["y"]))

    def _log1p(self, equation: Any, x: str) -> str:
        return self.op("Log", self.op("Add", x, self.constant(1)))

    def _expm1(self, equation: Any, x: str) -> str:
        return self.op("Sub", self.op("Exp", x), self.constant(1))

    def _erfc(self, equation: Any, x: str) -> str:
        return self.op("Sub", self.constant(1), self.op("Erf", x))

    def _dot_general(self, equation: Any, a: str, b: str) -> str:
        summed, batched = equation.params["dimension_numbers"]
        ranks = [x.aval.ndim for x in equation.invars]
        if (ranks[1], *map(list, summed), list(batched[0])) == (2, [ranks[0] - 1], [0], []):
            return self.op("MatMul", a, b)
        left, right = string.ascii_lowercase[: ranks[0]], list(string.ascii_lowercase[-ranks[1] :])
        for i, j in (*zip(*summed, strict=True), *zip(*batched, strict=True)):
            right[j] = left[i]
        free = [x for x in (*left, *right) if (x in left) != (x in right)]
        result = "".join([*(left[i] for i in batched[0]), *free])
        return self.op("Einsum", a, b, equation=f"{left},{''.join(right)}->{result}")

    def _reduce_window_max(self, equation: Any, x: str) -> str:
        """Translates a pooling of images [batch, H, W, channels]."""
        keys = ("window_dimensions", "window_strides", "padding")
        sizes, strides, padding = (equation.params[key][1:-1] for key in keys)
        if len(sizes) != 2 or equation.params[keys[0]] != (1, *sizes, 1):
            raise UsageError("format=onnx can translate a pooling only over a height and a width.")
        pads = [int(pair[side]) for side in (0, 1) for pair in padding]
        x = self.op("Transpose", x, perm=[0, 3, 1, 2])
        pooled = self.op("MaxPool", x, kernel_shape=sizes, strides=strides, pads=pads)
        return self.op("Transpose", pooled, perm=[0, 2, 3, 1])

    def _conv_general_dilated(self, equation: Any, x: str, kernel: str) -> str:
        params = equation.params
        if set(params["lhs_dilation"]) != {1}:
            raise UsageError("format=onnx cannot translate a transposed convolution.")
        of_input, of_kernel, of_output = params["dimension_numbers"]
        result = self.op(
            "Conv",
            self.op("Transpose", x, perm=of_input),
            self.op("Transpose", kernel, perm=of_kernel),
            strides=params["window_strides"],
            dilations=params["rhs_dilation"],
            pads=[int(pair[side]) for side in (0, 1) for pair in params["padding"]],
            group=params["feature_group_count"],
        )
        return self.op("Transpose", result, perm=np.argsort(of_output).tolist())


def _batch_of(size: Any) -> Any:
    return jax.export.symbolic_shape("batch", scope=size.scope)[0]


def _type(dtype: Any) -> int:
    dtype = np.dtype(dtype)
    return _exact_type(np.int64 if dtype.kind == "i" else dtype)


def _exact_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
