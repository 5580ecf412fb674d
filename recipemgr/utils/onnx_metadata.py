"""The keys of the metadata that recipemgr writes into ONNX files."""

ABOUT = "recipemgr"  # of the model: the command line's JSON
BITS = "recipemgr.bits"  # of an initializer: the width of its integers
ZEROS = "recipemgr.zeros"  # of an initializer with zero points: how many of its weights are zero
