"""The exact matrix of a linear crossbar, by nested dissection.

A block of cells has a port at both ends of each wire. At the near end, towards the driver or the
readout, its voltage is given and the current into it follows. At the far end the current out of it
is given and the voltage follows. Unlike an admittance, the symmetric matrix of this relation stays
finite at zero resistance, and has no large terms that cancel. Its ports run: the rows' near ends,
their far ends, the columns' near ends, their far ends.

Neighbouring blocks are joined in pairs until one is left, in `O(n^3)` operations for `n` by `n`.
The code runs on NumPy's arrays too, which saves a single solve the seconds of compiling.
"""

import functools
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap
from numpy.typing import NDArray

Matrix: TypeAlias = Array | NDArray[np.floating]
"""An array of JAX's or of NumPy's. All the arrays of one solve are of one kind."""

_SMALL = 8
"""Blocks of so many cells a side are solved whole, which compiles faster than their joins."""


def solved(g: Matrix, row_ohms: Matrix, column_ohms: Matrix) -> Matrix:
    """Return the effective conductances of `g[inputs, outputs]`, in siemens.

    The resistances, in ohms, broadcast against `g`. Each cell has the segment of its row that leads
    to it, and the segment of its column that leaves it.
    """
    (m, n), xp = g.shape, g.__array_namespace__()
    height, width = min(m, _SMALL), min(n, _SMALL)
    # Empty cells beyond the wires' open ends change nothing.
    down, along = (1 << ((size - 1) // _SMALL).bit_length() for size in (m, n))
    cells = xp.stack(xp.broadcast_arrays(g, row_ohms, column_ohms))[:, ::-1]
    cells = xp.pad(cells, [(0, 0), (0, down * height - m), (0, along * width - n)])
    blocks = _small_blocks(cells.reshape(3, down, height, along, width))
    while blocks.shape[:2] != (1, 1):
        if blocks.shape[1] > 1 and (width <= height or blocks.shape[0] == 1):
            blocks, width = _joined(blocks[:, ::2], blocks[:, 1::2], 0, height), 2 * width
        else:
            blocks, height = _joined(blocks[::2], blocks[1::2], 2 * height, width), 2 * height
    return -blocks[0, 0, :m, 2 * height : 2 * height + n][::-1]


matrix = jax.jit(solved)
"""The effective conductances from `solved`, compiled, for JAX's arrays."""


def _small_blocks(cells: Matrix) -> Matrix:
    """Return each small block's port matrix, `[blocks down, blocks along, ports, ports]`.

    `cells` is `[g and both resistances, blocks down, rows, blocks along, columns]`.

    Within a block the devices' currents `j` solve `(1 + g K) j = g U x`. `K` is the resistance of
    the path that two cells share, and `U` each device's voltage with no current, for ports `x`.
    """
    (g, r, c), xp = cells.transpose(0, 1, 3, 2, 4), cells.__array_namespace__()
    (*blocks, height, width), r, c = g.shape, r.cumsum(3), c.cumsum(2)
    row, column = (a.ravel() for a in np.indices((height, width)))
    on_row, on_column = (
        np.eye(size, dtype=g.dtype)[index][None, None]
        for size, index in ((height, row), (width, column))
    )
    g, to_row, to_column = (a.reshape(*blocks, -1, 1) for a in (g, r, c))
    shared = sum(
        xp.where((line == line[:, None])[None, None], xp.where(is_nearer, path, path.mT), 0)
        for line, place, path in ((row, column, to_row), (column, row, to_column))
        for is_nearer in [(place[:, None] < place[None])[None, None]]
    )
    one = xp.ones_like(g)
    u = xp.concatenate(
        [one * on_row, -to_row * on_row, -one * on_column, to_column * on_column], -1
    )
    ends = [xp.zeros_like(r[..., 0]), r[..., -1], xp.zeros_like(c[..., 0, :]), c[..., -1, :]]
    rows, columns = np.arange(2 * height), 2 * height + np.arange(2 * width)
    through = np.eye(u.shape[-1], dtype=g.dtype)[[*np.roll(rows, height), *np.roll(columns, width)]]
    wires: Matrix = through[None, None] - xp.concatenate(ends, -1)[..., None] * _eye(u.shape[-1], g)
    return wires + _matmul(u.mT, _solve(_eye(height * width, g) + g * shared, g * u))


def _joined(first: Matrix, second: Matrix, start: int, wires: int) -> Matrix:
    """Return the port matrices of pairs of blocks that are joined along so many `wires`.

    The wires' far ends in `first` meet their near ends in `second`. `start` is the number of the
    first near port of those wires: 0 for rows, and twice the block's height for columns.
    """
    xp = first.__array_namespace__()
    size, near, far = first.shape[-1], start + np.arange(wires), start + wires + np.arange(wires)
    crossing = np.delete(np.arange(size), [*near, *far]).reshape(2, -1)
    along, across = [near, size + far], [end + side for end in crossing for side in (0, size)]
    kept = np.concatenate(across + along if start else along + across)
    is_first = (kept < size)[None, None, None]

    rows = xp.concatenate([first, second], 2).take(np.r_[kept, far, size + near], 2, mode="clip")
    rows = rows.take(kept % size, 3, mode="clip")
    outer, a, b = xp.split(rows, [len(kept), len(kept) + wires], 2)
    unjoined: Matrix = xp.where(is_first == is_first.mT, outer, 0)
    # On the seam, v = a x + z i and i = b x + y v, where x is what is given at the other ports.
    a, b = xp.where(is_first, a, 0), xp.where(is_first, 0, b)
    z, y = (
        block[..., port[0] : port[-1] + 1, port[0] : port[-1] + 1]
        for block, port in ((first, far), (second, near))
    )
    v = _solve(_eye(wires, z) - _matmul(z, y), a + _matmul(z, b))
    seam = xp.concatenate([b + _matmul(y, v), v], 2)
    return unjoined + _matmul(xp.concatenate([a, b], 2).mT, seam)


def _eye(size: int, like: Matrix) -> Matrix:
    """Return an identity matrix that broadcasts against a grid of blocks."""
    eye: Matrix = like.__array_namespace__().eye(size, dtype=like.dtype)
    return eye[None, None]


def _matmul(a: Matrix, b: Matrix) -> Matrix:
    """Return `a @ b`, never in TF32."""
    if isinstance(a, np.ndarray):
        product: Matrix = a @ b
        return product
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def _solve(a: Matrix, b: Matrix) -> Matrix:
    """Return `x` with `a @ x = b`, which is differentiated implicitly."""
    if isinstance(a, np.ndarray):
        return np.linalg.solve(a, b)

    def direct(a: Array, _: object, b: Array) -> Array:
        x: Array = lax.platform_dependent(a, b, cpu=_solve_in_turn, default=jnp.linalg.solve)
        return x

    solvers = (functools.partial(direct, lax.stop_gradient(side)) for side in (a, a.mT))
    x: Array = lax.custom_linear_solve(functools.partial(_matmul, a), b, *solvers)
    return x


@custom_vmap
def _solve_in_turn(a: Array, b: Array) -> Array:
    """Solve one system at a time, under vmap too.

    jaxlib hands a batch to XLA's threads, and waits on one of them. So as many batches at once as
    there are threads, such as two layers' on two cores, never end.
    """
    flat = tuple(lax.collapse(m, 0, m.ndim - 2) for m in (a, b))
    x: Array = lax.map(lambda system: jnp.linalg.solve(*system), flat)
    return x.reshape(b.shape)


@_solve_in_turn.def_vmap
def _as_more_systems(size: int, is_mapped: list[bool], *system: Array) -> tuple[Array, bool]:
    """Treat an axis that `vmap` adds as one more axis of systems."""
    pairs = zip(system, is_mapped, strict=True)
    return _solve_in_turn(
        *(m if mapped else lax.broadcast(m, (size,)) for m, mapped in pairs)
    ), True
