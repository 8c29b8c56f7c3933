"""Tiny random weights in the published layouts, and NumPy reference networks with no folded or fused operations."""

import numpy as np
from safetensors.numpy import save_file
from scipy.special import erf, softmax

WIDTH, MLP_WIDTH = 128, 96


def write_random_weights(path, modules, other_shapes):
    """Write random weights to the new directory `path`, and return them by name.

    `modules` maps the prefix of each weight and bias pair to the weight's shape. `other_shapes` has the other tensors.
    """
    generator, weights = np.random.default_rng(0), {}
    for name, shape in modules.items():
        noise = generator.normal(size=shape)
        weights[f"{name}weight"] = 1 + noise / 5 if len(shape) == 1 else noise / np.prod(shape[1:]) ** 0.5
        weights[f"{name}bias"] = generator.normal(size=shape[0]) / 5
    weights |= {name: generator.normal(size=shape) / 2 for name, shape in other_shapes.items()}
    weights = {name: array.astype(np.float32) for name, array in weights.items()}
    path.mkdir()
    save_file(weights, path / "model.safetensors")
    return weights


def build_layer_shapes(prefix, norms, square_layers):
    shapes = dict.fromkeys(norms, (WIDTH,)) | dict.fromkeys(square_layers, (WIDTH, WIDTH))
    shapes |= {"mlp.fc1": (MLP_WIDTH, WIDTH), "mlp.fc2": (WIDTH, MLP_WIDTH)}
    return {f"{prefix}.{name}.": shape for name, shape in shapes.items()}


def write_tiny_dinov2(directory, size, depth):
    modules = {"embeddings.patch_embeddings.projection.": (WIDTH, 3, 14, 14), "layernorm.": (WIDTH,)}
    other_shapes = {"embeddings.cls_token": (1, 1, WIDTH), "embeddings.position_embeddings": (1, 26, WIDTH)}
    square_layers = [
        f"attention.{part}"
        for part in ("attention.query", "attention.key", "attention.value", "output.dense")
    ]
    for index in range(depth):
        modules |= build_layer_shapes(f"encoder.layer.{index}", ["norm1", "norm2"], square_layers)
        other_shapes |= {f"encoder.layer.{index}.layer_scale{n}.lambda1": (WIDTH,) for n in (1, 2)}
    return write_random_weights(directory / f"dinov2-{size}", modules, other_shapes)


def write_tiny_siglip(directory):
    """Write and return the weights of a tiny SigLIP for 64 by 64 pixel inputs."""
    modules = {
        "vision_model.embeddings.patch_embedding.": (WIDTH, 3, 16, 16),
        "vision_model.post_layernorm.": (WIDTH,),
        "vision_model.head.attention.in_proj_": (3 * WIDTH, WIDTH),
        **build_layer_shapes("vision_model.head", ["layernorm"], ["attention.out_proj"]),
    }
    square_layers = [f"self_attn.{part}_proj" for part in ("q", "k", "v", "out")]
    for index in range(12):
        modules |= build_layer_shapes(
            f"vision_model.encoder.layers.{index}", ["layer_norm1", "layer_norm2"], square_layers
        )
    other_shapes = {
        "vision_model.embeddings.position_embedding.weight": (16, WIDTH),
        "vision_model.head.probe": (1, 1, WIDTH),
    }
    return write_random_weights(directory / "siglip-base-patch16-224", modules, other_shapes)


def compute_bicubic_weights(input_size, output_size):
    """Return the (output_size, input_size) weights of cubic convolution with a = -0.75 and replicated edges."""
    weights = np.zeros((output_size, input_size))
    for row, centre in enumerate((np.arange(output_size) + 0.5) * input_size / output_size - 0.5):
        for tap in range(int(np.floor(centre)) - 1, int(np.floor(centre)) + 3):
            x = abs(centre - tap)
            weight = 1.25 * x**3 - 2.25 * x**2 + 1 if x <= 1 else -0.75 * (x**3 - 5 * x**2 + 8 * x - 4)
            weights[row, np.clip(tap, 0, input_size - 1)] += weight
    return weights


def standardize_tokens(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)


def apply_layer_norm(weights, x, name):
    return standardize_tokens(x) * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def apply_linear(weights, x, name):
    return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]


def apply_attention(*parts):
    q, k, v = (part.reshape(len(part), -1, 64).swapaxes(0, 1) for part in parts)
    return (softmax(q @ k.swapaxes(1, 2) / 8, axis=-1) @ v).swapaxes(0, 1).reshape(parts[0].shape)


def embed_patches(weights, image, name):
    side = weights[f"{name}.weight"].shape[-1]
    patches = image.reshape(len(image) // side, side, -1, side, 3)
    return (
        np.einsum("rycxk,wkyx->rcw", patches, weights[f"{name}.weight"], optimize=True)
        + weights[f"{name}.bias"]
    )


def run_reference_dinov2(weights, pixels, depth):
    """Yield the class token and the mean patch token after each layer."""
    image = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    x = embed_patches(weights, image, "embeddings.patch_embeddings.projection")
    rows, columns, width = x.shape
    positions = weights["embeddings.position_embeddings"][0]
    side = round((len(positions) - 1) ** 0.5)
    position_grid = positions[1:].reshape(side, side, -1)
    x += np.einsum(
        "ra,cb,abw->rcw",
        compute_bicubic_weights(side, rows),
        compute_bicubic_weights(side, columns),
        position_grid,
        optimize=True,
    )
    x = np.r_[weights["embeddings.cls_token"][0] + positions[:1], x.reshape(-1, width)]
    for index in range(depth):
        layer = f"encoder.layer.{index}"
        h = apply_layer_norm(weights, x, f"{layer}.norm1")
        h = apply_attention(
            *(
                apply_linear(weights, h, f"{layer}.attention.attention.{part}")
                for part in ("query", "key", "value")
            )
        )
        x = (
            x
            + apply_linear(weights, h, f"{layer}.attention.output.dense")
            * weights[f"{layer}.layer_scale1.lambda1"]
        )
        h = apply_linear(weights, apply_layer_norm(weights, x, f"{layer}.norm2"), f"{layer}.mlp.fc1")
        x = (
            x
            + apply_linear(weights, h * (1 + erf(h / 2**0.5)) / 2, f"{layer}.mlp.fc2")
            * weights[f"{layer}.layer_scale2.lambda1"]
        )
        yield apply_layer_norm(weights, x, "layernorm")[0], standardize_tokens(x)[1:].mean(axis=0)


def run_reference_siglip(checkpoint, pixels):
    """Return the pooled output, and the standardized tokens after 0 to 12 layers."""
    weights = {name.removeprefix("vision_model."): array for name, array in checkpoint.items()}

    def apply_mlp(x, name):
        h = apply_linear(weights, x, f"{name}.mlp.fc1")
        return apply_linear(
            weights, h * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3))) / 2, f"{name}.mlp.fc2"
        )

    x = embed_patches(weights, pixels / 127.5 - 1, "embeddings.patch_embedding").reshape(-1, WIDTH)
    x += weights["embeddings.position_embedding.weight"]
    states = [standardize_tokens(x)]
    for index in range(12):
        layer = f"encoder.layers.{index}"
        h = apply_layer_norm(weights, x, f"{layer}.layer_norm1")
        h = apply_attention(*(apply_linear(weights, h, f"{layer}.self_attn.{part}_proj") for part in "qkv"))
        x = x + apply_linear(weights, h, f"{layer}.self_attn.out_proj")
        x = x + apply_mlp(apply_layer_norm(weights, x, f"{layer}.layer_norm2"), layer)
        states.append(standardize_tokens(x))
    x = np.r_[weights["head.probe"][0], apply_layer_norm(weights, x, "post_layernorm")]
    q, k, v = np.split(
        x @ weights["head.attention.in_proj_weight"].T + weights["head.attention.in_proj_bias"], 3, axis=1
    )
    x = apply_linear(weights, apply_attention(q[:1], k[1:], v[1:]), "head.attention.out_proj")
    return (x + apply_mlp(apply_layer_norm(weights, x, "head.layernorm"), "head"))[0], states
