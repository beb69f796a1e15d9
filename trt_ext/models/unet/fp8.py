"""Which layers run in FP8, and how a graph rounds to it.

Only a transformer block's largest products do. The layers whose error would reach the picture most directly stay in
fp16: convolutions, embeddings, norms, attention itself and its output, and all that reads the prompt.

TensorRT runs a product in FP8 only if its scales are constants. So they all are `SCALE`, and a layer's *balance* does
their work: the input is multiplied by it and the weight divided by it, which leaves the product as it was.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...graph.nodes import Graph

DTYPE = "float8_e4m3fn"
SCALE = 1 / 8  # a stored value times this is the true one; the typical ones then keep all their bits
LARGEST = 448 * SCALE

# Groups of layers that share an input, by their names in a block.
SELF_ATTENTION = ("attn1.to_q", "attn1.to_k", "attn1.to_v")
QUERIES = ("attn2.to_q",)
WIDENING = ("ff.net.0.proj",)
NARROWING = ("ff.net.2",)
GROUPS = (SELF_ATTENTION, QUERIES, WIDENING, NARROWING)


def balance_key(block: str, group: Sequence[str]) -> str:
    return f"{block}.{group[0]}.balance"


def stored_as(dtype: str) -> str:
    """The type of rounded values in a graph of `dtype`. NumPy has no FP8, so the reference runner's are float32."""
    return DTYPE if dtype == "float16" else dtype


def rounded(g: Graph, x: str, balance: str, channels: int) -> str:
    """Saturates at `LARGEST`. The balance is repeated for each channel: with one value the kernel is half as fast."""
    x = g.op("QuantizeLinear", g.op("Mul", x, g.weight(balance, channels)), g.constant(SCALE), output_dtype=DTYPE)
    return x if stored_as(g.dtype) == DTYPE else g.op("DequantizeLinear", x, g.constant(1))


def widened(g: Graph, x: str) -> str:
    return g.op("DequantizeLinear" if stored_as(g.dtype) == DTYPE else "Mul", x, g.constant(SCALE))
