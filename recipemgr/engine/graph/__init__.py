"""An ONNX file as nodes, constants and layers, and the shapes that given inputs lead to."""
