"""What each kind of mixer keeps, reads and computes, from its dimensions. Its weights are counted elsewhere."""

from math import inf

from moesim.system.layers import Attention, FeedForward, Mixer, MixerKind, State

INDEX_BITS = 8 + 32 / 128  # DeepSeek's indexer keeps FP8 keys, with a 32-bit scale for each 128 values
DENSE_BLOCK = FeedForward(kind="dense", operations=4)  # a norm, two products and the activation
MOE_BLOCK = FeedForward(kind="moe", operations=2)  # a norm and the router. Shared experts run beside the routed ones

_PLAIN = 6  # a norm, two projections, the rotation, the cache write and attention
_LATENT = 5  # two more norms and three more projections
_INDEXER = 6  # two projections, a norm, the cache write, the scores and their top k
_COMPRESSOR = 3  # a projection, the pooling and the cache write
# For each value of state: the decay, then a multiply and an add for each of the write, the read and any delta's read.
_RECURRENT: dict[MixerKind, tuple[int, int]] = {"linear": (7, 10), "state-space": (5, 7), "convolution": (0, 5)}


def grouped(heads: int, kv_heads: int, key: int, value: int, window: float = inf) -> Mixer:
    """Attention whose heads share keys and values in groups."""
    values, flops = kv_heads * (key + value), 2 * heads * (key + value)
    term = Attention(values=values, flops=flops, keeps=window, reads=window, parts=kv_heads)
    return Mixer(kind="full" if window == inf else "sliding", attention=(term,), operations=_PLAIN)


def latent(heads: int, rank: int, rope: int, plain: int, value: int, window: float = inf) -> Mixer:
    """One latent vector a token, which every head reads, so every GPU holds all of it."""
    flops, absorbed = 2 * heads * (plain + rope + value), 2 * heads * (2 * rank + rope)
    term = Attention(values=rank + rope, flops=flops, absorbed_flops=absorbed, keeps=window, reads=window)
    return Mixer(kind="latent", attention=(term,), operations=_PLAIN + _LATENT)


def indexer(heads: int, width: int, stride: int = 1, bits: float = INDEX_BITS) -> Attention:
    """It scores every entry, with one small key for each."""
    return Attention(values=width, bits=bits, flops=2 * heads * width, stride=stride)


def sparse(mixer: Mixer, top_k: int, index: Attention | None) -> Mixer:
    """`mixer`, reading only the tokens that an indexer picks. Each token has its own, so nothing is expanded once."""
    term = mixer.attention[0]
    term = term.model_copy(update={"reads": top_k, "flops": term.decode_flops, "absorbed_flops": 0})
    terms = (term, index) if index else (term,)
    return Mixer(kind="sparse", attention=terms, operations=mixer.operations + _INDEXER * bool(index))


def compressed(heads: int, width: int, window: int, stride: int, top_k: float, index: Attention | None) -> Mixer:
    """A window of tokens, and one entry for each `stride` of all tokens. An entry is both key and value."""
    terms = [Attention(values=width, flops=4 * heads * width, keeps=window, reads=window)]
    if stride:
        terms.append(Attention(values=width, flops=4 * heads * width, stride=stride, reads=top_k))
    operations = _PLAIN + _LATENT + _COMPRESSOR * bool(stride) + (_INDEXER + _COMPRESSOR) * bool(index)
    kind: MixerKind = "compressed" if stride else "sliding"
    return Mixer(kind=kind, attention=(*terms, index) if index else tuple(terms), operations=operations)


def borrowing(mixer: Mixer) -> Mixer:
    """`mixer`, reading an earlier layer's cache."""
    first, *rest = mixer.attention
    return mixer.model_copy(update={"attention": (first.model_copy(update={"keeps": 0}), *rest)})


def recurrent(kind: MixerKind, values: int, bits: int, convolved: int, parts: int, convolved_bits: int = 16) -> Mixer:
    """A state of `values`, and the `convolved` last inputs of a short convolution."""
    flops, operations = _RECURRENT[kind]
    state = State(bytes=(values * bits + convolved * convolved_bits) // 8, flops=flops * values, parts=parts)
    return Mixer(kind=kind, state=state, operations=operations)
