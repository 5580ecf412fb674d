"""Small transformers in the spellings of several exporters, and their runs between guard pages."""

from dataclasses import dataclass, fields

import numpy as np
import onnx

from recipemgr.engine.graph.layers import find_layers
from recipemgr.engine.graph.reading import Graph
from recipemgr.engine.planning.memory import Workspace
from recipemgr.engine.tokens.choice import with_offset_layers
from recipemgr.engine.tokens.plan import TokenPlan
from tests.engine.graphs import HELPERS, TARGETS, Net, guarded

VOCABULARY, LONGEST = 50, 128
LOWEST = np.finfo(np.float32).min
F = np.float32

CHOICES = {
    "opset": (11, 14, 18),
    "precision": ("float", "static", "token", "dynamic", "unsigned", "everywhere"),
    "sparsity": (0, 0.3, 0.8),
    "block": (1, 4),
    "heads": (3, 4),
    "depth": (8, 10, 16),
    "hidden": (36, 130, 900),
    "embeddings": ("float", "bytes", "given"),
    "norm": ("post", "pre", "rms"),
    "activation": ("erf", "tanh", "gated"),
    "mask": ("none", "keys", "fill", "causal", "by head"),
    "attention": ("plain", "fused", "merged", "rotary", "rare"),
    "head": ("states", "first", "last", "mean", "max", "learnt", "classes"),
}


@dataclass
class Encoder:
    opset: int = 18
    precision: str = "float"
    sparsity: float = 0
    block: int = 4
    heads: int = 2
    depth: int = 8
    hidden: int = 36
    embeddings: str = "float"
    norm: str = "post"
    activation: str = "erf"
    mask: str = "keys"
    attention: str = "plain"
    head: str = "states"
    blocks: int = 1

    @classmethod
    def numbered(cls, number):
        """Consecutive numbers go through every choice, in seeded combinations."""
        chosen = {}
        for seed, field in enumerate(fields(cls)[:-1]):
            turn, place = divmod(number, len(choices := CHOICES[field.name]))
            order = np.random.default_rng([seed, turn]).permutation(len(choices))
            chosen[field.name] = choices[order[place]]
        return cls(**chosen)

    @property
    def width(self):
        return self.heads * self.depth

    def feeds(self, lengths, length=None, seed=0):
        random, shape = np.random.default_rng(seed), (len(lengths), length or max(lengths))
        x = random.integers(VOCABULARY, size=shape)
        if self.embeddings == "given":
            x = random.standard_normal((*shape, self.width), F)
        return {"x0": x, "x1": (np.arange(shape[1]) < np.array(lengths)[:, None]).astype(np.int64)}

    def model(self):
        self.net, self.random = net, _ = Net(self.opset), np.random.default_rng(0)
        given, mask = self.feeds([3]).values()
        x = net.input(given, ["batch", "length", *given.shape[2:]])
        self.keep = net.input(mask, ["batch", "length"])
        self.sizes = [self.with_axes("Unsqueeze", net.Gather(net.Shape(x), i), 0) for i in (0, 1)]
        x = x if self.embeddings == "given" else self.embedded(x)
        for _ in range(self.blocks):
            for part in (self.attend, self.feed_forward):
                is_post = self.norm == "post"
                x = net.Add(x, part(x if is_post else self.normalized(x)))
                x = self.normalized(x) if is_post else x
        return net.model(self.pooled(x))

    def with_axes(self, op, x, *axes, **attributes):
        as_input = self.opset >= (13 if op in ("Unsqueeze", "ReduceSum") else 18)
        add = getattr(self.net, op)
        return add(x, np.array(axes), **attributes) if as_input else add(x, axes=axes, **attributes)

    def noise(self, *shape):
        return self.random.standard_normal(shape, F)

    def leading(self, table, *axes):
        """A table cut to the call's length along some axes."""
        ends = self.net.Concat(*[self.sizes[1]] * len(axes), axis=0)
        return self.net.Slice(table, [0] * len(axes), ends, list(axes))

    def embedded(self, ids):
        net, table = self.net, self.noise(VOCABULARY, self.width)
        if self.embeddings == "bytes":
            codes = net.Gather((table * 30).clip(-127, 127).astype(np.int8), ids)
            x = net.DequantizeLinear(codes, F(0.03), np.int8(1))
        else:
            x = net.Gather(table, ids)
        positions = self.leading(np.arange(LONGEST)[None], 1)
        return net.Add(x, net.Gather(self.noise(LONGEST, self.width) / 2, positions))

    def normalized(self, x):
        net, weight = self.net, 1 + self.noise(self.width) / 5
        if self.opset >= 17 and self.norm != "rms":
            return net.LayerNormalization(x, weight, self.noise(self.width) / 5)
        if self.norm != "rms":
            x = net.Sub(x, self.with_axes("ReduceMean", x, -1))
        variance = self.with_axes("ReduceMean", net.Pow(x, F(2)), -1)
        return net.Mul(net.Div(x, net.Sqrt(net.Add(variance, F(1e-5)))), weight)

    def linear(self, x, inputs, outputs):
        net, bias = self.net, self.noise(outputs) / 5
        kept = (self.random.random((inputs, outputs)) >= self.sparsity).repeat(self.block, axis=0)
        codes = (self.noise(inputs, outputs) * 50).clip(-127, 127) * kept[:inputs]
        codes, scale = codes.astype(np.int8), F(0.02037 / np.sqrt(inputs * (1 - self.sparsity)))
        if self.precision == "float":
            return net.Add(net.MatMul(x, codes * scale), bias)
        if self.precision in ("dynamic", "unsigned"):
            x, step, zero = net.DynamicQuantizeLinear(x, outputs=3)
            operands = [x, codes, zero]
            if self.precision == "unsigned":  # with a zero point, less which some leave int8
                operands = [x, codes.view(np.uint8) ^ 128, zero, np.uint8(135)]
            sums = net.Cast(net.MatMulInteger(*operands), to=onnx.TensorProto.FLOAT)
            return net.Add(net.Mul(sums, net.Mul(step, np.full(outputs, scale))), bias)
        weights = net.DequantizeLinear(codes, scale)
        if self.precision == "token":
            step = net.Max(net.Div(self.with_axes("ReduceMax", net.Abs(x), -1), F(127)), F(1e-9))
            x = net.rounded(net.Div(x, step), 1, np.uint8(128))
            return net.Add(net.Mul(net.MatMul(x, weights), step), bias)
        zero = np.int8(3) if self.precision == "everywhere" else np.uint8(120)
        return net.Add(self.rounded(net.MatMul(net.rounded(x, 0.0417, zero), weights)), bias)

    def rounded(self, x, scale=0.0513, zero=128):
        return self.net.rounded(x, scale, np.uint8(zero)) if self.precision == "everywhere" else x

    def feed_forward(self, x):
        net, h = self.net, self.linear(x, self.width, self.hidden)
        if self.activation == "erf":
            h = net.Mul(net.Mul(h, net.Add(net.Erf(net.Div(h, F(2**0.5))), F(1))), F(0.5))
        elif self.activation == "tanh":
            cubic = net.Add(h, net.Mul(F(0.044715), net.Pow(h, F(3))))
            step = net.Tanh(net.Mul(cubic, F((2 / np.pi) ** 0.5)))
            h = net.Mul(net.Mul(F(0.5), h), net.Add(F(1), step))
        else:
            h = net.Mul(net.Mul(h, net.Sigmoid(h)), self.linear(x, self.width, self.hidden))
        return self.linear(h, self.hidden, self.width)

    def attend(self, x):
        net, (batch, length), width = self.net, self.sizes, self.width

        def shaped(x, *sizes):
            return net.Reshape(x, net.Concat(*sizes, axis=0))

        def merged(x):
            return shaped(x, [-1], length, [self.depth]) if self.attention == "merged" else x

        if self.attention == "fused":
            parts = net.Split(
                self.linear(x, width, 3 * width),
                axis=2,
                outputs=3,
                **({"num_outputs": 3} if self.opset >= 18 else {}),
            )
        else:
            parts = [self.linear(x, width, width) for _ in range(3)]
        by_head = (shaped(part, batch, length, [-1, self.depth]) for part in parts)
        q, k, v = (merged(net.Transpose(part, perm=[0, 2, 1, 3])) for part in by_head)
        if self.attention == "rotary":
            q, k = self.rotated(q), self.rotated(k)
        k = net.Transpose(k, perm=[0, 2, 1] if self.attention == "merged" else [0, 1, 3, 2])
        scores = net.Div(self.rounded(net.MatMul(q, k), 0.1931), F(self.depth**0.5))
        scores = self.masked(shaped(scores, batch, [self.heads], length, length))
        if self.attention == "rare":  # which the attention kernel cannot do
            scores = net.Add(scores, net.ReduceL2(q, keepdims=0))
        weights = net.Softmax(scores, axis=3)
        if self.mask == "causal":
            weights = net.Where(net.IsNaN(weights), F(0), weights)
        if self.attention == "merged":
            weights = shaped(weights, [-1], length, length)
        mixed = net.MatMul(self.rounded(weights, 1 / 255, 0), self.rounded(v))
        mixed = net.Transpose(shaped(mixed, batch, [self.heads], length, [-1]), perm=[0, 2, 1, 3])
        leading = (
            net.Shape("x0") if self.attention == "fused" and self.embeddings != "given" else [0, 0]
        )
        return self.linear(shaped(mixed, leading, [width]), width, width)

    def rotated(self, x):
        net, half = self.net, self.depth // 2
        angles = np.tile(np.arange(LONGEST, dtype=F)[:, None] / np.arange(1, half + 1, dtype=F), 2)
        low, high = (net.Slice(x, [start], [start + half], [3]) for start in (0, half))
        cos, sin = (self.leading(function(angles), 0) for function in (np.cos, np.sin))
        return net.Add(net.Mul(x, cos), net.Mul(net.Concat(net.Neg(high), low, axis=-1), sin))

    def masked(self, scores):
        net = self.net
        keep = self.with_axes("Unsqueeze", self.keep, 1, 2)
        if self.mask == "none":
            return scores
        if self.mask == "fill":
            return net.Where(net.Equal(keep, 0), LOWEST, scores)
        if self.mask == "causal":
            earlier = self.leading(np.tri(LONGEST, dtype=bool), 0, 1)
            seen = net.And(net.Cast(keep, to=onnx.TensorProto.BOOL), earlier)
            return net.Add(scores, net.Where(seen, F(0), F(-np.inf)))
        if self.mask == "by head":
            scores = net.Add(scores, self.leading(self.noise(self.heads, LONGEST, LONGEST), 1, 2))
        dropped = net.Sub(F(1), net.Cast(keep, to=onnx.TensorProto.FLOAT))
        return net.Add(scores, net.Mul(dropped, LOWEST))

    def pooled(self, x):
        net, keep = self.net, self.with_axes("Unsqueeze", self.keep, 2)
        if self.head in ("first", "last"):
            picked = net.Gather(x, 0 if self.head == "first" else -1, axis=1)
            return net.Tanh(self.linear(picked, self.width, 3))
        if self.head == "mean":
            weights = net.Cast(net.Expand(keep, net.Shape(x)), to=onnx.TensorProto.FLOAT)
            return self.with_axes("ReduceSum", net.Mul(x, weights), 1)
        if self.head == "learnt":
            return self.with_axes("ReduceSum", net.Mul(x, self.with_axes("ReduceL2", x, 2)), 1)
        if self.head == "max":
            return self.with_axes("ReduceMax", net.Where(net.Equal(keep, 0), F(-9), x), 1)
        return self.linear(x, self.width, 5) if self.head == "classes" else x


def token_plan_of(model, target=TARGETS[0], threads=1, skip_padding=False):
    graph = Graph(onnx.ModelProto.FromString(model.SerializeToString()))
    layers = with_offset_layers(graph, find_layers(graph)[0])
    return TokenPlan(graph, layers, target, threads, skip_padding)


def run_guarded(plan, feeds, threads=1):
    """Twice: with a guard page directly before each piece of memory, and directly after."""
    results = []
    for at_end in (False, True):
        own = {}
        for name, x in feeds.items():
            own[name] = guarded(x.nbytes, at_end).view(x.dtype).reshape(x.shape)
            own[name][...] = x
        binding, workspace = plan.binder.bind(own), Workspace(0, 0, threads)
        workspace.arena = guarded(plan.arena(binding).size, at_end)
        workspace.scratch = [guarded(plan.arena(binding).scratch, at_end) for _ in range(threads)]
        values = plan.run_body(own, binding, workspace, HELPERS)
        plan.outsides.postlude.run(values)
        results.append(values[plan.body.lowering.graph.outputs[0]])
    np.testing.assert_array_equal(*results)
    return results[0]
