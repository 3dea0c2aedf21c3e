"""More programs, unlike the twelve in shape, operators and access pattern. Each stands below its answer in numpy."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import tir
from tir import te

PROGRAMS, ANSWERS = {}, {}
TAPS = [count / 16 for count in (1, 4, 6, 4, 1)]


def answered_by(answer):
    def register(make):
        PROGRAMS[make.__name__], ANSWERS[make.__name__] = make, answer

    return register


@answered_by(np.matmul)
def batched_matmul():
    A, B = te.placeholder((48, 100, 72)), te.placeholder((48, 72, 112))
    C = te.einsum("bir,brj->bij", A, B)
    return te.function(A, B, C)


@answered_by(lambda a, b: a.T @ b)
def transposed_matmul():
    A, B = te.placeholder((3000, 200)), te.placeholder((3000, 328))
    C = te.einsum("ri,rj->ij", A, B)
    return te.function(A, B, C)


@answered_by(np.matmul)
def matvec():
    A, X = te.placeholder((3000, 1200)), te.placeholder(1200)
    Y = te.einsum("ir,r->i", A, X)
    return te.function(A, X, Y)


@answered_by(np.matmul)
def int8_matmul():
    A, B, r = te.placeholder((192, 512), "int8"), te.placeholder((512, 640), "int8"), te.reduce_axis(512, "r")
    C = te.compute((192, 640), lambda i, j: te.sum(A[i, r].astype("int32") * B[r, j].astype("int32"), r))
    return te.function(A, B, C)


@answered_by(lambda x, up, down: np.maximum(x @ up, 0) @ down + x)
def mlp():
    X, Up, Down = te.placeholder((2000, 96)), te.placeholder((96, 384)), te.placeholder((384, 96))
    hidden = te.einsum("ir,rj->ij", X, Up)
    active = te.compute(hidden.shape, lambda i, j: te.maximum(hidden[i, j], 0))
    mixed = te.einsum("ir,rj->ij", active, Down)
    Y = te.compute(X.shape, lambda i, j: mixed[i, j] + X[i, j])
    return te.function(X, Up, Down, Y)


def _strided_windows(x):
    return sliding_window_view(x, (3, 3), (2, 3))[:, :, ::2, ::2]


@answered_by(lambda x, w: np.einsum("ncyxij,ocij->noyx", _strided_windows(x), w, optimize=True))
def strided_conv():
    X, W = te.placeholder((4, 32, 57, 57)), te.placeholder((96, 32, 3, 3))
    c, v, u = te.reduce_axis(32, "c"), te.reduce_axis(3, "v"), te.reduce_axis(3, "u")
    Y = te.compute((4, 96, 28, 28), lambda n, o, y, x: te.sum(X[n, c, 2 * y + v, 2 * x + u] * W[o, c, v, u], [c, v, u]))
    return te.function(X, W, Y)


@answered_by(lambda x: _strided_windows(x).max((-1, -2)))
def max_pool():
    X, v, u = te.placeholder((4, 64, 113, 113)), te.reduce_axis(3, "v"), te.reduce_axis(3, "u")
    Y = te.compute((4, 64, 56, 56), lambda n, c, y, x: te.max(X[n, c, 2 * y + v, 2 * x + u], [v, u]))
    return te.function(X, Y)


@answered_by(lambda x: (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5))
def column_norm():
    X, r = te.placeholder((5000, 320)), te.reduce_axis(5000, "r")
    total = te.compute(320, lambda j: te.sum(X[r, j], r))
    centred = te.compute(X.shape, lambda i, j: X[i, j] - total[j] * (1 / 5000))
    squares = te.compute(320, lambda j: te.sum(centred[r, j] ** 2, r))
    scale = te.compute(320, lambda j: 1 / te.sqrt(squares[j] * (1 / 5000) + 1e-5))
    Y = te.compute(X.shape, lambda i, j: centred[i, j] * scale[j])
    return te.function(X, Y)


@answered_by(
    lambda x, gate, gain: x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5) * gain * gate / (1 + np.exp(-gate))
)
def gated_rmsnorm():
    X, Gate, Gain = te.placeholder((300, 4096)), te.placeholder((300, 4096)), te.placeholder(4096)
    squares = te.einsum("ir,ir->i", X, X)
    scale = te.compute(300, lambda i: 1 / te.sqrt(squares[i] * (1 / 4096) + 1e-5))
    Y = te.compute(X.shape, lambda i, j: X[i, j] * scale[i] * Gain[j] * Gate[i, j] * te.sigmoid(Gate[i, j]))
    return te.function(X, Gate, Gain, Y)


@answered_by(np.transpose)
def transpose():
    X = te.placeholder((1500, 1100))
    Y = te.einsum("ij->ji", X)
    return te.function(X, Y)


def _doubled_rows(x):
    above, middle, below = x[:-2], x[1:-1], x[2:]
    return np.stack([0.25 * above + 0.75 * middle, 0.75 * middle + 0.25 * below], 1).reshape(-1, x.shape[1])


@answered_by(lambda x: _doubled_rows(_doubled_rows(x.T).T))
def upsample():
    X = te.placeholder((722, 1282))
    wide = te.compute((722, 2560), lambda y, x: X[y, x // 2 + 1] * 0.75 + X[y, x // 2 + x % 2 * 2] * 0.25)
    Y = te.compute((1440, 2560), lambda y, x: wide[y // 2 + 1, x] * 0.75 + wide[y // 2 + y % 2 * 2, x] * 0.25)
    return te.function(X, Y)


def halved(image):
    """It may be numpy's or PyTorch's, as for `diffused` and `weighted_channels`."""
    rows, columns = image.shape
    short = sum(image[k : rows - 4 + k : 2] * tap for k, tap in enumerate(TAPS))
    return sum(short[:, k : columns - 4 + k : 2] * tap for k, tap in enumerate(TAPS))


@answered_by(halved)
def downsample():
    X = te.placeholder((1443, 2563))
    short = te.compute((720, 2563), lambda y, x: sum(X[2 * y + k, x] * tap for k, tap in enumerate(TAPS)))
    Y = te.compute((720, 1280), lambda y, x: sum(short[y, 2 * x + k] * tap for k, tap in enumerate(TAPS)))
    return te.function(X, Y)


def diffused(u):
    inner = slice(1, -1)
    around = u[:-2, inner, inner] + u[2:, inner, inner] + u[inner, :-2, inner] + u[inner, 2:, inner]
    return u[inner, inner, inner] * 0.4 + (around + u[inner, inner, :-2] + u[inner, inner, 2:]) * 0.1


@answered_by(lambda u: diffused(diffused(u)))
def heat_3d():
    def step(U):
        def element(z, y, x):
            around = U[z, y + 1, x + 1] + U[z + 2, y + 1, x + 1] + U[z + 1, y, x + 1] + U[z + 1, y + 2, x + 1]
            return U[z + 1, y + 1, x + 1] * 0.4 + (around + U[z + 1, y + 1, x] + U[z + 1, y + 1, x + 2]) * 0.1

        return te.compute([extent - 2 for extent in U.shape], element)

    X = te.placeholder((104, 124, 204))
    half = step(X)
    Y = step(half)
    return te.function(X, Y)


def weighted_channels(image):
    return (image[..., 0] * 77 + image[..., 1] * 150 + image[..., 2] * 29) // 256


@answered_by(weighted_channels)
def gray():
    X, weights = te.placeholder((1440, 2560, 3), "uint8"), list(enumerate((77, 150, 29)))
    total = te.compute((1440, 2560), lambda y, x: sum(X[y, x, c].astype("uint16") * weight for c, weight in weights))
    Y = te.compute(total.shape, lambda y, x: (total[y, x] // 256).astype("uint8"))
    return te.function(X, Y)


@answered_by(lambda table, where: table[where.astype(int)].sum(1))
def embedding_bag():
    Table, Where, r = te.placeholder((4096, 96)), te.placeholder((3000, 20), "int32"), te.reduce_axis(20, "r")
    Y = te.compute((3000, 96), lambda i, j: te.sum(Table[Where[i, r], j], r))
    return te.function(Table, Where, Y)


@answered_by(lambda x: x.argmax(1))
def argmax():
    return tir.parse("""
@T.prim_func
def main(X: T.Buffer((2000, 1000), "float32"), Y: T.Buffer((2000,), "int32")):
    top = T.alloc_buffer((2000,))
    for i, r in T.grid(2000, 1000):
        with T.block("Y"):
            v_i, v_r = T.axis.remap("SR", [i, r])
            with T.init():
                Y[v_i] = -1
                top[v_i] = T.min_value("float32")
            place: T.int32 = T.Select(top[v_i] > X[v_i, v_r] or top[v_i] == X[v_i, v_r] and Y[v_i] < v_r, Y[v_i], v_r)
            value: T.float32 = T.Select(top[v_i] > X[v_i, v_r], top[v_i], X[v_i, v_r])
            Y[v_i] = place
            top[v_i] = value
""")


@answered_by(lambda a, b: np.array([np.sqrt(((row - b) ** 2).sum(1)) for row in a]))
def distances():
    A, B, r = te.placeholder((900, 40)), te.placeholder((1100, 40)), te.reduce_axis(40, "r")
    squares = te.compute((900, 1100), lambda i, j: te.sum((A[i, r] - B[j, r]) ** 2, r))
    Y = te.compute(squares.shape, lambda i, j: te.sqrt(squares[i, j]))
    return te.function(A, B, Y)
