"""Writes the files beside it: cosines as Keras, JAX and Paddle export them.

    python make.py keras|jax|paddle

Each framework needs an environment of its own. `versions.txt` says what wrote the stored files.
A file compares `q` with `table` or, if it has one input, with the constant GALLERY.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

FOLDER = Path(__file__).parent
WIDTH = 8
GALLERY = np.sin(np.arange(1, 7 * WIDTH + 1, dtype=np.float32) ** 2).reshape(7, WIDTH)


def from_keras():
    import keras
    import tensorflow as tf
    import tf2onnx

    unit = tf.math.l2_normalize

    def outer(q, table):
        norms = tf.norm(q, axis=1, keepdims=True), tf.norm(table, axis=1, keepdims=True)
        return tf.matmul(q, table, transpose_b=True) / tf.matmul(*norms, transpose_b=True)

    def norms_broadcast(q, table):
        norms = tf.norm(q, axis=1)[:, None] * tf.norm(table, axis=1)[None, :]
        return q @ tf.transpose(table) / norms

    def tensordot(q, table):
        norms = tf.tensordot(tf.norm(q, axis=1), tf.norm(table, axis=1), 0)
        return tf.tensordot(q, table, [[1], [1]]) / norms

    layer = keras.layers.UnitNormalization()
    pairs = {
        "product": lambda q, t: tf.matmul(unit(q, 1), unit(t, 1), transpose_b=True),
        "layers": lambda q, t: keras.ops.matmul(layer(q), keras.ops.transpose(layer(t))),
        "dot_layer": lambda q, t: keras.layers.Dot(2, normalize=True)([q[None], t[None]])[0],
        "broadcast": lambda q, t: -keras.losses.cosine_similarity(q[:, None], t[None]),
        "outer": outer,
        "norms_broadcast": norms_broadcast,
        "tensordot": tensordot,
    }
    galleries = {
        "gallery": lambda q: -keras.losses.cosine_similarity(q[:, None], GALLERY[None]),
        "gallery_one_query": lambda q: -keras.losses.cosine_similarity(q, GALLERY),
    }
    for name, function in {**pairs, **galleries}.items():
        inputs = [tf.TensorSpec((1 if "one_query" in name else None, WIDTH), name="q")]
        inputs += [tf.TensorSpec((None, WIDTH), name="table")] * (name in pairs)
        yield name, tf2onnx.convert.from_function(tf.function(function), inputs, opset=17)[0]


def from_jax():
    import jax.numpy as jnp
    import optax
    from jax2onnx import to_onnx

    def norm(x, **options):
        return jnp.linalg.norm(x, axis=-1, **options)

    def unit(x):
        return x / norm(x, keepdims=True)

    forms = {
        "product": lambda q, t: unit(q) @ unit(t).T,
        "einsum": lambda q, t: jnp.einsum("nd,md->nm", unit(q), unit(t)),
        "broadcast": lambda q, t: optax.cosine_similarity(q[:, None], t[None], epsilon=1e-8),
        "outer": lambda q, t: q @ t.T / jnp.outer(norm(q), norm(t)),
        "norms_broadcast": lambda q, t: q @ t.T / (norm(q)[:, None] * norm(t)[None, :]),
    }
    for name, function in forms.items():
        sizes = (3, 7) if name == "outer" else ("n", "m")  # `outer` takes no variable size
        yield name, to_onnx(function, [(size, WIDTH) for size in sizes], opset=21)


def from_paddle():
    import paddle
    import paddle2onnx
    from paddle.nn.functional import cosine_similarity, normalize

    def outer(q, table):
        norms = (paddle.linalg.norm(x, axis=1) for x in (q, table))
        return paddle.matmul(q, table, transpose_y=True) / paddle.outer(*norms)

    forms = {
        "product": lambda q, t: paddle.matmul(normalize(q), normalize(t), transpose_y=True),
        "broadcast": lambda q, t: cosine_similarity(q.unsqueeze(1), t.unsqueeze(0), axis=2),
        "outer": outer,
    }

    class Layer(paddle.nn.Layer):
        def __init__(self, function):
            super().__init__()
            self.function = function

        def forward(self, q, table):
            return self.function(q, table)

    inputs = [paddle.static.InputSpec([None, WIDTH], "float32", name) for name in ("q", "table")]
    for name, function in forms.items():
        with tempfile.TemporaryDirectory() as folder:
            paddle.jit.save(Layer(function), stem := f"{folder}/model", inputs)
            paddle2onnx.export(f"{stem}.json", "", f"{stem}.onnx", 17, optimize_tool=None)
            yield name, onnx.load(f"{stem}.onnx")


if __name__ == "__main__":
    framework = sys.argv[1]
    exports = {"keras": from_keras, "jax": from_jax, "paddle": from_paddle}[framework]
    for form, model in exports():
        onnx.save(model, FOLDER / f"{framework}_{form}.onnx")
