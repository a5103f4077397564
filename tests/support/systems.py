"""Small models with the structures that tensor parallelism and training at scale must cope with."""

import numpy as np

from support.chips import text_model

VOCABULARY, TOKENS = 36, 4


def weights_for(**shapes):
    random = np.random.default_rng(0)
    return {
        name: random.standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5) for name, shape in shapes.items()
    }


def language_model(layers=1, hidden=24, heads=6, dropout=False):
    """A pre-norm decoder with queries, keys and values in one weight, and a head that is tied to its embedding."""
    shapes, lines = (
        {"table": (VOCABULARY, hidden), "places": (TOKENS, hidden)},
        ["e = Gather(table, ids) h0 = Add(e, places)"],
    )
    for n in range(layers):
        shapes |= {f"qkv{n}": (hidden, 3 * hidden), f"b{n}": (3 * hidden,), f"out{n}": (hidden, hidden)}
        shapes |= {f"up{n}": (hidden, 2 * hidden), f"down{n}": (2 * hidden, hidden), f"gain{n}": (hidden,)}
        text = f"""
            n# = LayerNormalization(h#, gain#) m# = MatMul(n#, qkv#) a# = Add(m#, b#)
            q#, k#, v# = Split<axis = 2, num_outputs = 3>(a#)
            qr# = Reshape(q#, split) kr# = Reshape(k#, split) vr# = Reshape(v#, split)
            qt# = Transpose<perm = [0, 2, 1, 3]>(qr#) kt# = Transpose<perm = [0, 2, 3, 1]>(kr#)
            vt# = Transpose<perm = [0, 2, 1, 3]>(vr#)
            s# = MatMul(qt#, kt#) sm# = Add(s#, causal) w# = Softmax(sm#)
            d# = {"Dropout(w#, ratio, on)" if dropout else "Identity(w#)"}
            c# = MatMul(d#, vt#) ct# = Transpose<perm = [0, 2, 1, 3]>(c#) cr# = Reshape(ct#, merge)
            o# = MatMul(cr#, out#) r# = Add(h#, o#)
            u# = MatMul(r#, up#) g# = Gelu(u#) f# = MatMul(g#, down#) h{n + 1} = Add(r#, f#)
        """
        lines.append(text.replace("#", str(n)))
    constants = {"split": np.array([0, 0, heads, -1]), "merge": np.array([0, 0, -1])}
    constants |= {"causal": np.triu(np.full((TOKENS, TOKENS), -1e4, np.float32), 1)}
    constants |= {"ratio": np.array(0.25, np.float32), "on": np.array(True)} if dropout else {}
    signature = f"g (int64[batch, {TOKENS}] ids) => (float[batch, {TOKENS}, {VOCABULARY}] y)"
    body = f"{' '.join(lines)} tied = Transpose(table) y = MatMul(h{layers}, tied)"
    return text_model(f"{signature} {{ {body} }}", **weights_for(**shapes), **constants)


def tokens(batch, seed=0):
    """Inputs and labels."""
    ids, labels = np.random.default_rng(seed).integers(VOCABULARY, size=(2, batch, TOKENS))
    labels[0, 0] = -100
    return {"ids": ids}, labels


def convolutional_network():
    return text_model(
        """g (float[batch, 3, 6, 6] x) => (float[batch, 5] y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, first, bias) r = Relu(a)
            p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r)
            d = Conv<group = 12, pads = [1, 1, 1, 1]>(p, depthwise) t = Tanh(d) c = Conv(t, pointwise) s = Add(c, p)
            m = GlobalAveragePool(s) f = Flatten(m) y = Gemm<transB = 1>(f, head, last)
        }""",
        **weights_for(
            first=(12, 3, 3, 3), bias=(12,), depthwise=(12, 1, 3, 3), pointwise=(12, 12, 1, 1), head=(5, 12), last=(5,)
        ),
    )


def images(batch, seed=0):
    random = np.random.default_rng(seed)
    return {"x": random.standard_normal((batch, 3, 6, 6), np.float32)}, random.integers(5, size=batch)


MODELS = {"language": (language_model, tokens), "images": (convolutional_network, images)}
