"""Features from several layers of SigLIP's vision tower and its pooled output, computed in one forward pass."""

from typing import Literal

import numpy as np

from ..core.arrays import Matrix, Vector
from .image import Picture
from .networks import vit_graph
from .networks.runtime import compute_moments
from .networks.transformer import (
    HEAD_WIDTH,
    NORM_EPSILON,
    Tower,
    TransformerExtractor,
    build_pixel_projection,
)
from .networks.weights import Weights

_PIXEL_MEAN_AND_STD = np.full(3, 0.5)


class Siglip(TransformerExtractor):
    """SigLIP features: the pooled output `siglip.class`, and blocks like `siglip.9.mean` and `siglip.9.spread`."""

    kind: Literal["siglip"] = "siglip"

    @property
    def repository(self) -> str:
        return "google/siglip-base-patch16-224"

    def build_tower(self, weights: Weights) -> Tower:
        """Return the SigLIP vision tower for `weights`."""
        return _SiglipTower(self, weights.select_module("vision_model"))


class _SiglipTower(Tower):
    patch_side = 16

    def __init__(self, extractor: Siglip, weights: Weights) -> None:
        self._extractor, self._weights = extractor, weights
        self._projection, bias = build_pixel_projection(
            *weights.get_weight_and_bias("embeddings.patch_embedding"),
            _PIXEL_MEAN_AND_STD,
            _PIXEL_MEAN_AND_STD,
        )
        self._offsets = (weights["embeddings.position_embedding.weight"] + bias).astype(np.float32)
        self._output_layers = sorted({*extractor.layers, extractor.depth})
        self._head = _AttentionPoolingHead(weights)

    def serialize_graph(self) -> bytes:

        def build_layer(layer_weights: Weights) -> vit_graph.Layer:
            qkv = vit_graph.Linear.concatenate(
                *(layer_weights.get_weight_and_bias(f"self_attn.{part}_proj") for part in "qkv")
            )
            return vit_graph.Layer(
                qkv=qkv.fold_norm(*layer_weights.get_weight_and_bias("layer_norm1")),
                attention_output=vit_graph.Linear.concatenate(
                    layer_weights.get_weight_and_bias("self_attn.out_proj")
                ),
                fc1=vit_graph.Linear.concatenate(layer_weights.get_weight_and_bias("mlp.fc1")).fold_norm(
                    *layer_weights.get_weight_and_bias("layer_norm2")
                ),
                fc2=vit_graph.Linear.concatenate(layer_weights.get_weight_and_bias("mlp.fc2")),
                uses_tanh_gelu=True,
            )

        layers = (
            build_layer(self._weights.select_module(f"encoder.layers.{index}"))
            for index in range(self._extractor.depth)
        )
        return vit_graph.build_graph(
            self._projection, layers, self._output_layers, self._extractor.precision == "int8"
        )

    def compute_grid_shape(self, picture: Picture) -> tuple[int, int]:
        """Return a square grid, because SigLIP was trained on images that were resized to a square."""
        side = round(len(self._offsets) ** 0.5)
        return side, side

    def build_inputs(self, patches: Matrix, rows: int, columns: int) -> tuple[Matrix, Matrix]:
        return patches, self._offsets

    def compute_blocks(self, states: list[Matrix], patch_weights: Vector) -> dict[str, Vector]:
        blocks = {"siglip.class": self._head.pool_tokens(states[-1])}
        for name, tokens in self.get_patch_tokens(states).items():
            blocks |= compute_moments(name, tokens, patch_weights)
        return blocks

    def get_patch_tokens(self, states: list[Matrix]) -> dict[str, Matrix]:
        return {
            f"siglip.{layer}": states[self._output_layers.index(layer)] for layer in self._extractor.layers
        }


class _AttentionPoolingHead:
    """Attention pooling with one learned query.

    The query is constant, so the keys and values of individual tokens need not be computed.
    """

    def __init__(self, weights: Weights) -> None:
        head = weights.select_module("head")
        width = head["probe"].size
        query_weight, key_weight, self._value_weight = head["attention.in_proj_weight"].reshape(
            3, -1, HEAD_WIDTH, width
        )
        query_bias, _, self._value_bias = head["attention.in_proj_bias"].reshape(3, -1, HEAD_WIDTH)
        query = query_weight @ head["probe"].ravel() + query_bias
        self._score_weight = np.einsum("hd,hdw->hw", query, key_weight) / HEAD_WIDTH**0.5
        self._gain, self._shift = weights.get_weight_and_bias("post_layernorm")
        self._norm = head.get_weight_and_bias("layernorm")
        self._attention_output, self._fc1, self._fc2 = map(
            head.get_weight_and_bias, ("attention.out_proj", "mlp.fc1", "mlp.fc2")
        )

    def pool_tokens(self, normalised: Matrix) -> Vector:
        """Return the pooled output, of shape (width,), of `normalised` tokens of shape (n_tokens, width)."""
        tokens = normalised * self._gain + self._shift
        scores = np.einsum("hw,tw->ht", self._score_weight, tokens)
        attention = np.exp(scores - scores.max(axis=1, keepdims=True))
        attended = np.einsum("ht,tw->hw", attention / attention.sum(axis=1, keepdims=True), tokens)
        x = _apply_linear(
            (np.einsum("hdw,hw->hd", self._value_weight, attended) + self._value_bias).ravel(),
            *self._attention_output,
        )
        gain, shift = self._norm
        hidden = _apply_linear((x - x.mean()) / np.sqrt(x.var() + NORM_EPSILON) * gain + shift, *self._fc1)
        hidden *= (1 + np.tanh((2 / np.pi) ** 0.5 * (hidden + 0.044715 * hidden**3))) / 2
        return x + _apply_linear(hidden, *self._fc2)


def _apply_linear(x: Vector, weight: Matrix, bias: Vector) -> Vector:
    # Unlike BLAS, einsum stays on one thread.
    return np.einsum("oi,i->o", weight, x) + bias
