"""Running a plan: checking a call, and walking its programs and ONNX Runtime's regions."""
