"""Dense linear algebra on several small systems at once, one in each lane.

`system` is (rows, columns, lanes). Its first `size` rows hold the lower triangle of a precision P,
row `size` holds a right-hand side, and three spare rows follow so that loops can take four at a
time. `size` is even. Vectors are (size, lanes).
"""

from __future__ import annotations

from pmf_dask.kernels.jit import part
from pmf_dask.kernels.layout import Array
from pmf_dask.kernels.vectors import inverse_root, rolled
from pmf_dask.kernels.wide import everywhere, get, put

SPARE_ROWS = 3


@part
def factorize(system: Array, size: int) -> None:
    """Replace P = LLᵀ by L, with 1/L on its diagonal, and the right-hand side b by L⁻¹b."""
    stride = system.shape[1]
    for j in range(0, size, 2):
        top, low = j * stride, (j + 1) * stride
        a, b, c = get(system, top + j), get(system, low + j), get(system, low + j + 1)
        for k in range(j):
            rolled()
            x, y = get(system, top + k), get(system, low + k)
            a, b, c = a - x * x, b - x * y, c - y * y
        first = inverse_root(a)
        link = b * first
        second = inverse_root(c - link * link)
        put(system, top + j, first), put(system, low + j, link)
        put(system, low + j + 1, second)
        for row in range(j + 2, size + 1, 4):
            r0 = row * stride
            r1, r2, r3 = r0 + stride, r0 + 2 * stride, r0 + 3 * stride
            s0, t0 = get(system, r0 + j), get(system, r0 + j + 1)
            s1, t1 = get(system, r1 + j), get(system, r1 + j + 1)
            s2, t2 = get(system, r2 + j), get(system, r2 + j + 1)
            s3, t3 = get(system, r3 + j), get(system, r3 + j + 1)
            for k in range(j):
                rolled()
                x, y = get(system, top + k), get(system, low + k)
                v0, v1 = get(system, r0 + k), get(system, r1 + k)
                v2, v3 = get(system, r2 + k), get(system, r3 + k)
                s0, s1, s2, s3 = s0 - v0 * x, s1 - v1 * x, s2 - v2 * x, s3 - v3 * x
                t0, t1, t2, t3 = t0 - v0 * y, t1 - v1 * y, t2 - v2 * y, t3 - v3 * y
            s0, s1, s2, s3 = s0 * first, s1 * first, s2 * first, s3 * first
            put(system, r0 + j, s0), put(system, r0 + j + 1, (t0 - s0 * link) * second)
            put(system, r1 + j, s1), put(system, r1 + j + 1, (t1 - s1 * link) * second)
            put(system, r2 + j, s2), put(system, r2 + j + 1, (t2 - s2 * link) * second)
            put(system, r3 + j, s3), put(system, r3 + j + 1, (t3 - s3 * link) * second)


@part
def solve_transposed(system: Array, size: int, vector: Array) -> None:
    """vector ← L⁻ᵀ vector."""
    stride = system.shape[1]
    for j in range(size - 2, -1, -2):
        top, low = j * stride, (j + 1) * stride
        y = get(vector, j + 1) * get(system, low + j + 1)
        x = (get(vector, j) - get(system, low + j) * y) * get(system, top + j)
        put(vector, j, x), put(vector, j + 1, y)
        for k in range(j):
            rolled()
            rest = get(vector, k) - get(system, low + k) * y
            put(vector, k, rest - get(system, top + k) * x)


@part
def multiply_transposed(system: Array, size: int, vector: Array) -> None:
    """vector ← Lᵀ vector."""
    stride = system.shape[1]
    for j in range(0, size, 2):
        top, low = j * stride, (j + 1) * stride
        x, y = get(vector, j), get(vector, j + 1)
        for k in range(j):
            rolled()
            rest = get(vector, k) + get(system, low + k) * y
            put(vector, k, rest + get(system, top + k) * x)
        put(vector, j, x / get(system, top + j) + get(system, low + j) * y)
        put(vector, j + 1, y / get(system, low + j + 1))


@part
def invert(system: Array, rank: int, inverse: Array) -> None:
    """Write both triangles of the inverse of P's leading rank x rank block, given L.

    `inverse` has the shape of `system`.
    """
    stride, zero = system.shape[1], everywhere(system, 0.0)
    for j in range(rank - 1, -1, -1):
        pivot = get(system, j * stride + j)
        diagonal = pivot
        for row in range(j + 1, rank, 4):
            s0 = s1 = s2 = s3 = zero
            for k in range(j + 1, rank):
                rolled()
                x, at = get(system, k * stride + j), row * stride + k
                s0, s1 = s0 - get(inverse, at) * x, s1 - get(inverse, at + stride) * x
                s2 -= get(inverse, at + 2 * stride) * x
                s3 -= get(inverse, at + 3 * stride) * x
            sums = (s0, s1, s2, s3)
            for i in range(row, min(row + 4, rank)):
                value = sums[i - row] * pivot
                put(inverse, i * stride + j, value)
                put(inverse, j * stride + i, value)
                diagonal -= value * get(system, i * stride + j)
        put(inverse, j * stride + j, diagonal * pivot)
