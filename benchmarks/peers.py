"""Baseline ways to extract DINOv2 features, and the CPU's peak matrix-multiplication throughput."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import loky
import numpy as np
import onnx
from PIL import Image

from kinspace.core.settings import Settings
from kinspace.features.dinov2 import Dinov2
from kinspace.features.networks.runtime import open_session
from kinspace.models.extractor_spec import decode_to_picture


def extract_class_tokens(files: list[Path]) -> tuple[np.ndarray, float]:
    """Return class tokens from a batched transformers script (float32, 224 px), and its duration in seconds.

    The duration excludes imports and model loading.
    """
    import torch
    from transformers import AutoModel, BitImageProcessorPil

    processor = BitImageProcessorPil.from_pretrained("facebook/dinov2-small")
    network = AutoModel.from_pretrained("facebook/dinov2-small").eval()
    start, tokens = time.perf_counter(), []
    with torch.inference_mode():
        for offset in range(0, len(files), 16):
            images = [Image.open(file).convert("RGB") for file in files[offset : offset + 16]]
            tokens.append(network(**processor(images=images, return_tensors="pt")).pooler_output.numpy())
    return np.concatenate(tokens), time.perf_counter() - start


def time_onnx_float32(files: list[Path]) -> float:
    """Return the seconds that ONNX Runtime takes for the same class tokens, with one image on each core."""
    network = Dinov2(patches=256, layers=(12,), precision="float32").load_cached(Settings())
    return _time_in_parallel(
        lambda index: network.extract(decode_to_picture(files[index].read_bytes())), len(files)
    )


def measure_peak_throughput() -> dict[str, float]:
    """Return the operations per second, by precision, of ONNX Runtime's products of matrices that fit the cache.

    Each value is the best of five runs.
    """
    side, repeats, peaks, types = 768, 60, {}, onnx.TensorProto
    for name, operator, (left_dtype, right_dtype), (input_type, output_type) in (
        ("float32", "MatMul", (np.float32, np.float32), (types.FLOAT, types.FLOAT)),
        ("int8", "MatMulInteger", (np.uint8, np.int8), (types.UINT8, types.INT32)),
    ):
        value_infos = [
            [onnx.helper.make_tensor_value_info(tensor_name, element_type, [side, side])]
            for tensor_name, element_type in (("x", input_type), ("y", output_type))
        ]
        weights = [onnx.numpy_helper.from_array(np.ones((side, side), right_dtype), "w")]
        graph = onnx.helper.make_graph(
            [onnx.helper.make_node(operator, ["x", "w"], ["y"])], "product", *value_infos, weights
        )
        model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)], ir_version=9)
        session, x = open_session(model.SerializeToString(), "cpu"), np.ones((side, side), left_dtype)
        seconds = min(
            _time_in_parallel(lambda _, s=session, x=x: s.run(None, {"x": x}), repeats) for _ in range(5)
        )
        peaks[name] = 2 * side**3 * repeats / seconds
    return peaks


def _time_in_parallel(function: Callable[[int], object], call_count: int) -> float:
    """Return the seconds that `function` takes for each index below `call_count`, with one thread per core."""
    start = time.perf_counter()
    with ThreadPoolExecutor(loky.cpu_count()) as executor:
        list(executor.map(function, range(call_count)))
    return time.perf_counter() - start
