"""One plan for a transformer, whatever the batch size and the length of its inputs.

Apart from attention, a transformer treats each token alone. So its *body*, from the embeddings to
the last norm or layer, is compiled once, when the file is opened, for a list of tokens of any
length. A call packs the tokens of all its sequences into that list, and leaves the padding out.
ONNX Runtime runs the little that is left: the *prelude*, such as masks and position ids, and the
*postlude*, such as pooling and a classifier's head.

    anchor     where the body begins
    lowering   from the graph's nodes to expressions, by the ``rules`` of the operators
    schedule   from expressions to phases, each of which is a list of kernel calls
    packing    which tokens a call needs, and the tables that the kernels find them by
    outside    the prelude, the postlude, and any *islands* amid the body that no rule takes
    binding    all that a call needs to know, from its shapes and masks
    plan       all of that put together, and running it
    choice     whether a graph gets such a plan, and the kernels' self-check
"""
