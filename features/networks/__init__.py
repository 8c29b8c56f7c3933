"""Building and running the neural networks on ONNX Runtime."""
