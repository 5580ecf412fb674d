"""Keeping ``torch.compile`` out of code that reads the clock, or each step would recompile."""

from torch._compile import _disable_dynamo

# torch.compiler.disable, without the second that it takes to import the compiler.
uncompiled = _disable_dynamo
