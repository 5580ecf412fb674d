"""The kernels of a token plan. Like the engine's other kernels, they know nothing of ONNX.

A *vector* holds one channel of several tokens, a token in each SIMD lane. So norms, softmax and
per-token scales never combine lanes. A *tile* is the few vectors of tokens that one call of a
kernel works on. A *slot* is a value in memory, in which the channels of a vector's tokens lie
together. With 4 lanes, 3 channels and 6 tokens, whose last is repeated to fill its vector:

    channel 0      channel 1      channel 2      channel 0      channel 1      channel 2
    [t0 t1 t2 t3]  [t0 t1 t2 t3]  [t0 t1 t2 t3]  [t4 t5 t5 t5]  [t4 t5 t5 t5]  [t4 t5 t5 t5]

Every lane has 32 bits. Where values are narrower, a lane holds neighbouring channels: four of 8
bits, or two of 16. That is the *cell* which one multiply-add instruction takes.
"""
