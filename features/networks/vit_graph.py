"""Construction of a vision transformer's ONNX graph from its weights.

Adjacent linear maps are folded together wherever possible. The residual stream is kept centred, which reduces each
layer norm to a cheaper RMS norm. The stream is also multiplied by a fixed rotation. That changes no result, but
distributes the few outlier channels over all channels, so that one int8 scale suits a whole matrix.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import onnx
import scipy.fft

from ...core.arrays import Matrix, Vector
from .transformer import HEAD_WIDTH, NORM_EPSILON

# Products of full-range weights saturate on CPUs without VNNI.
_MAX_INT8_WEIGHT = 63


@dataclass(frozen=True)
class Linear:
    """The affine map `x @ weight + bias`."""

    weight: Matrix
    bias: Vector

    @staticmethod
    def concatenate(*pairs: tuple[Matrix, Vector]) -> Linear:
        """Concatenate the outputs of several maps, given as (weight, bias) `pairs` in PyTorch's layout."""
        weight, bias = (np.concatenate(parts, dtype=np.float64) for parts in zip(*pairs, strict=True))
        return Linear(weight.T, bias)

    def fold_norm(self, gain: Vector, shift: Vector) -> Linear:
        """Return the map with a preceding layer norm's `gain` and `shift` folded into it."""
        return Linear(gain[:, None] * self.weight, shift @ self.weight + self.bias)

    def compose_with(self, matrix: Matrix) -> Linear:
        """Return the map followed by a multiplication by `matrix`."""
        return Linear(self.weight @ matrix, self.bias @ matrix)

    def scale_outputs(self, gain: Vector) -> Linear:
        """Return the map with its outputs multiplied by `gain`."""
        return Linear(self.weight * gain, self.bias * gain)


@dataclass(frozen=True)
class Layer:
    """The linear maps of one transformer layer. `qkv` and `fc1` read tokens normalised without gain or shift."""

    qkv: Linear
    attention_output: Linear
    fc1: Linear
    fc2: Linear
    uses_tanh_gelu: bool = False
    has_outlier_activations: bool = False
    """Whether outlier activations would leave too few int8 levels for the rest. If so, `fc2` stays in float32."""


class _GraphBuilder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def add_constant(self, array: Matrix, dtype: type = np.float32) -> str:
        """Add `array` as an initializer, and return its name."""
        name = f"constant{len(self.constants)}"
        self.constants.append(onnx.numpy_helper.from_array(np.ascontiguousarray(array, dtype), name))
        return name

    def add_node(
        self, operator: str, inputs: Sequence[str], output_mask: Sequence[bool], **attributes: Any
    ) -> list[str]:
        """Add a node, and return the names of the outputs that `output_mask` selects."""
        domain, _, operator_type = operator.rpartition(".")
        outputs = [
            f"value{len(self.nodes)}_{index}" if is_used else "" for index, is_used in enumerate(output_mask)
        ]
        self.nodes.append(onnx.helper.make_node(operator_type, inputs, outputs, domain=domain, **attributes))
        return [name for name in outputs if name]

    def add_single_output_node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        """Add a node with one output, and return that output's name."""
        return self.add_node(operator, inputs, [True], **attributes)[0]

    def add_linear(self, x: str, linear: Linear, use_int8: bool) -> str:
        """Add the nodes that apply `linear` to `x`, and return the output's name."""
        bias = self.add_constant(linear.bias)
        if not use_int8:
            return self.add_single_output_node(
                "Add", self.add_single_output_node("MatMul", x, self.add_constant(linear.weight)), bias
            )
        scale = np.maximum(np.abs(linear.weight).max(axis=0), 1e-12) / _MAX_INT8_WEIGHT
        weight = self.add_constant(np.round(linear.weight / scale), np.int8)
        return self.add_single_output_node(
            "com.microsoft.DynamicQuantizeMatMul", x, weight, self.add_constant(scale), "", bias
        )


def build_graph(
    projection: Matrix, layers: Iterable[Layer], output_layers: Sequence[int], use_int8: bool
) -> bytes:
    """Return a serialized graph that outputs the normalised tokens after each of `output_layers`.

    Each output is (1, n_tokens, width). The initial tokens are `patches` @ `projection` + `offsets`. That product is
    part of the graph because a multithreaded BLAS may round it differently, and int8 layers amplify differences in the
    last bit.
    """
    width = projection.shape[1]
    signs = np.random.RandomState(0).choice([-1.0, 1.0], width)
    rotation = signs[:, None] * np.asarray(scipy.fft.dct(np.eye(width), norm="ortho"))
    stream_projection = rotation - rotation.mean(axis=0)
    graph = _GraphBuilder()
    ones = graph.add_constant(np.ones(width))

    def add_projection(normalised: str, linear: Linear) -> str:
        return graph.add_linear(normalised, Linear(rotation.T @ linear.weight, linear.bias), use_int8)

    def add_residual(stream: str, x: str, linear: Linear, use_int8: bool) -> list[str]:
        inputs = [stream, graph.add_linear(x, linear.compose_with(stream_projection), use_int8), ones]
        operator = "com.microsoft.SkipSimplifiedLayerNormalization"
        return graph.add_node(operator, inputs, [True, False, False, True], epsilon=NORM_EPSILON)

    embedded = graph.add_single_output_node(
        "Add", graph.add_single_output_node("MatMul", "patches", graph.add_constant(projection)), "offsets"
    )
    stream = graph.add_single_output_node("MatMul", embedded, graph.add_constant(stream_projection))
    normalised = graph.add_single_output_node(
        "SimplifiedLayerNormalization", stream, ones, epsilon=NORM_EPSILON, axis=-1
    )
    states = [normalised]
    for layer in islice(layers, max(output_layers)):
        parts = graph.add_node(
            "Split", [add_projection(normalised, layer.qkv)], [True] * 3, axis=-1, num_outputs=3
        )
        attended = graph.add_single_output_node(
            "com.microsoft.MultiHeadAttention", *parts, num_heads=width // HEAD_WIDTH
        )
        normalised, stream = add_residual(stream, attended, layer.attention_output, use_int8)
        gelu = "com.microsoft.FastGelu" if layer.uses_tanh_gelu else "com.microsoft.Gelu"
        hidden = graph.add_single_output_node(gelu, add_projection(normalised, layer.fc1))
        normalised, stream = add_residual(
            stream, hidden, layer.fc2, use_int8 and not layer.has_outlier_activations
        )
        states.append(normalised)
    outputs = [
        add_projection(states[layer_index], Linear(np.eye(width), np.zeros(width)))
        for layer_index in output_layers
    ]

    def describe_tokens(name: str, length: int = width) -> onnx.ValueInfoProto:
        return onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, "t", length])

    inputs = [describe_tokens("patches", len(projection)), describe_tokens("offsets")]
    body = onnx.helper.make_graph(
        graph.nodes, "vit", inputs, list(map(describe_tokens, outputs)), graph.constants
    )
    operators = [onnx.helper.make_opsetid("", 18), onnx.helper.make_opsetid("com.microsoft", 1)]
    return onnx.helper.make_model(body, opset_imports=operators, ir_version=9).SerializeToString()
