"""Export to ONNX: tracing, lowering to integer kernels, and the check against PyTorch."""
