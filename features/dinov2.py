"""Features from several layers of DINOv2, computed in one forward pass."""

from functools import cache
from typing import Any, Literal

import cv2
import numpy as np
from pydantic import Field, model_validator

from ..core.arrays import Matrix, Vector
from .image import Picture
from .networks import vit_graph
from .networks.runtime import compute_moments
from .networks.transformer import Tower, TransformerExtractor, build_pixel_projection
from .networks.weights import Weights

_PIXEL_MEAN = np.array([0.485, 0.456, 0.406])
_PIXEL_STD = np.array([0.229, 0.224, 0.225])


class Dinov2(TransformerExtractor):
    """DINOv2 features, in blocks named like `dinov2.9.class`, `dinov2.9.mean` and `dinov2.9.spread`.

    For each layer, these are the class token, and the mean and standard deviation of the foreground patch tokens.
    """

    kind: Literal["dinov2"] = "dinov2"
    size: Literal["small", "base", "large"] = "small"
    patches: int = Field(default=121, ge=16, le=1024)

    @property
    def repository(self) -> str:
        return f"facebook/dinov2-{self.size}"

    @property
    def depth(self) -> int:
        return 24 if self.size == "large" else 12

    @model_validator(mode="before")
    @classmethod
    def _set_default_layers(cls, data: Any) -> Any:
        """Spread the default `layers` over all 24 layers if `size` is "large"."""
        is_large = isinstance(data, dict) and data.get("size") == "large"
        return {"layers": (0, 6, 12, 18, 24)} | data if is_large else data

    def build_tower(self, weights: Weights) -> Tower:
        """Return the DINOv2 tower for `weights`."""
        return _Dinov2Tower(self, weights)


class _Dinov2Tower(Tower):
    patch_side = 14

    def __init__(self, extractor: Dinov2, weights: Weights) -> None:
        self._extractor, self._weights = extractor, weights
        self._positions = weights["embeddings.position_embeddings"][0].astype(np.float64)
        self._class_token = weights["embeddings.cls_token"][0] + self._positions[:1]
        kernel, bias = weights.get_weight_and_bias("embeddings.patch_embeddings.projection")
        self._projection, self._bias = build_pixel_projection(kernel, bias, _PIXEL_MEAN, _PIXEL_STD)
        self._get_offsets = cache(self._compute_offsets)
        self._gain, self._shift = weights.get_weight_and_bias("layernorm")

    def serialize_graph(self) -> bytes:

        def build_layer(layer_weights: Weights) -> vit_graph.Layer:
            qkv = vit_graph.Linear.concatenate(
                *(
                    layer_weights.get_weight_and_bias(f"attention.attention.{part}")
                    for part in ("query", "key", "value")
                )
            )
            return vit_graph.Layer(
                qkv=qkv.fold_norm(*layer_weights.get_weight_and_bias("norm1")),
                attention_output=vit_graph.Linear.concatenate(
                    layer_weights.get_weight_and_bias("attention.output.dense")
                ).scale_outputs(layer_weights["layer_scale1.lambda1"]),
                fc1=vit_graph.Linear.concatenate(layer_weights.get_weight_and_bias("mlp.fc1")).fold_norm(
                    *layer_weights.get_weight_and_bias("norm2")
                ),
                fc2=vit_graph.Linear.concatenate(layer_weights.get_weight_and_bias("mlp.fc2")).scale_outputs(
                    layer_weights["layer_scale2.lambda1"]
                ),
                has_outlier_activations=self._extractor.size != "small",
            )

        layers = (
            build_layer(self._weights.select_module(f"encoder.layer.{index}"))
            for index in range(self._extractor.depth)
        )
        return vit_graph.build_graph(
            self._projection, layers, self._extractor.layers, self._extractor.precision == "int8"
        )

    def compute_grid_shape(self, picture: Picture) -> tuple[int, int]:
        return picture.compute_grid_shape(self._extractor.patches)

    def build_inputs(self, patches: Matrix, rows: int, columns: int) -> tuple[Matrix, Matrix]:
        # A patch of zeros is the placeholder for the class token.
        return np.pad(patches, ((1, 0), (0, 0))), self._get_offsets(rows, columns)

    def compute_blocks(self, states: list[Matrix], patch_weights: Vector) -> dict[str, Vector]:
        blocks = {}
        for layer, state in zip(self._extractor.layers, states, strict=True):
            # Before the first layer the class token is the same for every image.
            if layer > 0:
                blocks[f"dinov2.{layer}.class"] = state[0] * self._gain + self._shift
            blocks |= compute_moments(f"dinov2.{layer}", state[1:], patch_weights)
        return blocks

    def get_patch_tokens(self, states: list[Matrix]) -> dict[str, Matrix]:
        return {
            f"dinov2.{layer}": state[1:] for layer, state in zip(self._extractor.layers, states, strict=True)
        }

    def _compute_offsets(self, rows: int, columns: int) -> Matrix:
        """Return what is added to the projected patches: the class token, position embeddings and bias."""
        patches = _resample_positions(self._positions[1:], rows, columns) + self._bias
        return np.concatenate([self._class_token, patches], dtype=np.float32)


def _resample_positions(positions: Matrix, rows: int, columns: int) -> Matrix:
    """Resize a square lattice of position embeddings bicubically, to shape (rows * columns, width)."""
    side = round(len(positions) ** 0.5)
    identity = np.eye(side)
    row_weights, column_weights = (
        cv2.resize(identity, (side, length), interpolation=cv2.INTER_CUBIC) for length in (rows, columns)
    )
    lattice = (row_weights @ positions.reshape(side, -1)).reshape(rows, side, -1)
    return (column_weights @ lattice).reshape(rows * columns, -1)
