"""The generated code, and the data that it reads. Nothing here knows of ONNX.

Each kernel's module has two halves: a function that lays out the arguments of a call, and a
frozen spec whose ``write`` method generates the code for them.
"""
