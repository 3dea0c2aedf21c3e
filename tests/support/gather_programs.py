"""Random programs in which data picks the places that are read and written, and may itself change."""

from support.nests import program_text

import tir

BUFFERS = "A(8,3):int32 I(4):int32 C(4,3):int32 D(8):int32 | B(8,3):int32"
PLACES = [
    "I[i] % 6",
    "I[i] % 4 + j",
    "I[0] % 6",
    "I[0] % 4 + j",
    "(I[i] + j) % 8",
    "I[j] % 6",
    "I[i] % 2 * 3 + j",
    "T.min(T.max(I[i], 0), 5) + j",
    "I[I[i] % 4] % 8",
    "i + j",
]
STAGES = [
    [
        '"B" over i<8 j<3: B[i, j] = A[i, j] * 2',
        '"B" over i<8 j<3 +k<2: B[i, j] = 0 => B[i, j] = B[i, j] + A[i, k]',
    ],
    ["", "", '"I" over i<4: I[i] = I[i] + A[i, 0]'],
    [
        '"C" over i<4 j<3: C[i, j] = B[{0}, j]',
        '"C" over i<4 j<3: C[i, j] = B[{0}, j] + B[{1}, 0]',
        '"C" over i<4 +j<3: C[i, 0] = 0 => C[i, 0] = C[i, 0] + B[{0}, j]',
        '"C" over i<4 j<3: I[i] = I[i] + 1; C[i, j] = B[{0}, j]',
    ],
    [
        "",
        '"D" over i<4 j<3: D[{0}] = D[{1}] + C[i, 0]',
        '"D" over i<4 j<3: D[{0}] = j; I[0] = I[0] + 1',
        '"D" over i<4 j<3: x: T.int32 = {0}; D[x] = D[x] * 2 + j',
    ],
]


def gather_program(rng):
    stages = [rng.choice(choices).format(*rng.choices(PLACES, k=2)) for choices in STAGES]
    return tir.parse(program_text(BUFFERS, "\n".join(filter(None, stages))))
