"""Experiments that tell a function of a graphon from a function of a matrix's single entries.

A function of the graphon does not notice when cells are split, nor when noise that averages to
zero is added to the entries. Everything here is in units of the box, so entries lie in [0, 1].

A response that falls like 1/n halves with each doubling of n, and one that stays does not change.
The ratios below lie between those two. They and the floors are empirical: the tests list the honest
and the faulty functions that they have to tell apart.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property, partial
from typing import TypeAlias

import numpy as np

from graphon_mv.checks import Array
from graphon_mv.errors import UndefinedError

#: From an n×n matrix to the k kernels that a function gives for it, of shape (k, n, n).
Field: TypeAlias = Callable[[Array], Array]
#: From a stack x of shape (k, n, n) and an n×n matrix to a function's values, in the shape of x.
AtEntries: TypeAlias = Callable[[Array, Array], Array]

BLOCKS = 16
SIZES = 32, 64, 128, 256, 512, 1024
#: Relative changes below this may be float32's rounding.
_SAME = 1e-5
#: Amplitudes of the noise. The fine one finds weak terms, and the wide one finds kinks.
_FINE, _WIDE = 1e-4, 1e-2
#: The values of x at which a function of the entry is probed.
LEVELS = np.array([0.007, 0.23, 0.46, 0.71, 0.993])
#: A shift of a base that leaves room for the noise, and moves its averages by far more than that.
NUDGE = 9e-4


class Experiment:
    """A ``field`` near the step graphon ``base``, relative to the field's own size there.

    At a state at rest that size is 0, so ``scale_at`` may give another graphon to measure it at.
    Kernels that are ``alike``, as a drift's at several values of x, share one size.
    """

    def __init__(
        self, field: Field, base: Array, scale_at: Array | None = None, alike: bool = False
    ) -> None:
        self._field, self._base = field, base
        self._matrix = blow_up(base, SIZES[0])
        kernels = field(self._matrix)
        self._scale = np.abs(kernels).max(axis=(1, 2), keepdims=True)
        if scale_at is not None:
            with suppress(UndefinedError):
                other = np.abs(field(blow_up(scale_at, SIZES[0])))
                self._scale = np.maximum(self._scale, other.max(axis=(1, 2), keepdims=True))
        if alike:
            self._scale = self._scale.max(keepdims=True)
        self._scale[self._scale == 0] = 1
        self._kernels = kernels / self._scale

    def field(self, matrix: Array) -> Array:
        """The field, in units of its largest value at the base."""
        return self._field(matrix) / self._scale

    def is_random(self) -> bool:
        """Whether a second call gives another result."""
        return _differ(self.field(self._matrix), self._kernels)

    def feels_splitting(self) -> bool:
        """Whether the field changes when every cell is split.

        One that reads the labels, as a regression on data does, only has to settle as n grows.
        """
        split = self.field(blow_up(self._base, SIZES[1]))
        change = np.abs(split - blow_up(self._kernels, SIZES[1])).max()
        # A field that is nearly 0 at the base, as past a hinge, magnifies float32's rounding.
        if change <= _SAME or change < min(30 * np.abs(self._bend).max(), 1e-3):
            return False
        order = np.random.default_rng(0).permutation(SIZES[0])
        shuffled = self.field(self._matrix[order][:, order])
        if not _differ(shuffled, self._kernels[:, order][:, :, order]):
            return True
        fields = [self._kernels, split, self.field(blow_up(self._base, SIZES[2]))]
        moves = _moves(fields)
        if (moves[1] > np.maximum(0.6 * moves[0], _SAME)).any():
            fields += [self.field(blow_up(self._base, size)) for size in SIZES[3:-1]]
            if any(map(_keeps_moving, _moves(fields).T)):
                return True
        return not _rms(fields[-3]) / 3 <= _rms(fields[-1]) <= 3 * _rms(fields[-3])

    def feels_entries(self) -> bool:
        """Whether the field at (x, y) follows noise in that entry itself, however large n is."""
        weak = _persists(partial(self._slope, _FINE), 1e-7 + 5 * self._rounding / _FINE)
        return weak or _persists(partial(self._slope, _WIDE), 1e-3 + 5 * self._rounding / _WIDE)

    def feels_variance(self) -> bool:
        """Whether the field follows the size of the noise, however large n is."""
        return _persists(self._curvature, 2e-3 + 5 * self._rounding / _WIDE**2)

    @cached_property
    def _bend(self) -> Array:
        """The field's own noise, which is large if it computes in float32."""
        jitter = 1e-6 * np.random.default_rng(0).random(self._matrix.shape)
        bend = sum(self.field(self._matrix + sign * (jitter + jitter.T)) for sign in (1, -1))
        return bend - 2 * self._kernels

    @property
    def _rounding(self) -> float:
        return min(_rms(self._bend), 1e-6)

    def _slope(self, amplitude: float, size: int) -> Array:
        matrix, signs = blow_up(self._base, size), cancelling_signs(size)
        change = self.field(matrix + amplitude * signs) - self.field(matrix - amplitude * signs)
        return _block_means(signs * change) / (2 * amplitude)

    def _curvature(self, size: int) -> Array:
        matrix, noise = blow_up(self._base, size), _WIDE * cancelling_signs(size)
        change = self.field(matrix + noise) + self.field(matrix - noise) - 2 * self.field(matrix)
        return _block_means(change) / (2 * _WIDE**2)


def field_at_levels(function: AtEntries, matrix: Array) -> Array:
    """A function of (x, gamma) as a field: one kernel for each of a few constant x."""
    return function(LEVELS[:, None, None] + np.zeros_like(matrix), matrix)


def mixes_entries(function: AtEntries, matrix: Array) -> bool:
    """Whether the value at one entry of x changes with the others, or with the height of the stack.

    Some entries of a stack are replaced by low or by high ones, and the rest must not notice.
    """
    shares = np.triu(np.random.default_rng(2).random((2, 3, *matrix.shape)))
    x, coins = shares + np.triu(shares, 1).swapaxes(-1, -2)
    values, kept = function(x, matrix), coins < np.array([0.5, 0.2, 0.05])[:, None, None]
    others = [np.where(kept, x, other) for other in (x / 50, 1 - x / 50)]
    # Each entry is computed by the same instructions as before, so not even rounding differs.
    change = max(np.abs(function(other, matrix) - values)[kept].max() for other in others)
    alone, scale = np.abs(function(x[0], matrix)[0] - values[0]).max(), np.abs(values).max()
    return bool(change > 1e-12 * scale or alone > _SAME * scale)


def changes_from_blocks(field: Field, size: int) -> bool:
    """Whether the field of a graphon with ``size`` blocks fails to be constant on them."""
    base, finer = bases(size)[0], 2 * size * -(-BLOCKS // size)
    coarse, fine = blow_up(field(base), finer), field(blow_up(base, finer))
    scale = np.abs(fine).max(axis=(1, 2), keepdims=True)
    return bool((np.abs(fine - coarse) > _SAME * scale).any())


def bases(size: int = BLOCKS) -> list[Array]:
    """Step graphons whose values span the box evenly, then mostly low, then mostly high."""
    rows, columns = np.triu_indices(size)
    levels = (np.random.default_rng(1).permutation(len(rows)) + 0.4) / len(rows)
    even = np.empty((size, size))
    even[rows, columns] = even[columns, rows] = levels
    return [
        _WIDE + (1 - 2 * _WIDE) * base.clip(1e-3, 1 - 1e-3) for base in (even, even**5, 1 - even**5)
    ]


def base_near(unit: Array) -> Array:
    """``unit`` with room for the noise, and shaken so that no two degrees or eigenvalues tie."""
    shake = 4 * _WIDE * (bases()[0] - 0.5)
    return unit.clip(3.1 * _WIDE, 1 - 3.1 * _WIDE) + shake


def blow_up(kernels: Array, size: int) -> Array:
    """Split the cells of kernels of shape (..., a, b) until there are ``size`` a side."""
    *_, rows, columns = kernels.shape
    return kernels.repeat(size // rows, axis=-2).repeat(size // columns, axis=-1)


def _persists(response: Callable[[int], Array], floor: float) -> bool:
    """Whether a response tends to a limit above the floor. An honest one falls like 1/n."""
    seen: list[Array] = []
    for size in SIZES:
        if size == SIZES[-1] and abs(seen[-1].mean()) < 0.53 * abs(seen[-2].mean()):
            break  # The largest size is slow, so it only settles a doubt.
        seen.append(response(size))
        latest = _rms(seen[-1])
        if latest < floor or (len(seen) > 1 and latest < min(1e-4, 0.3 * _rms(seen[-2]))):
            return False
        if len(seen) > 1 and _rms(seen[-1] - seen[-2]) < 0.1 * latest:
            return True
    if latest > max(0.75 * _rms(seen[-2]), 0.45 * _rms(seen[-3])):
        return True
    # Averaging over the blocks and extrapolating in n lift a weak term out of a strong 1/n one.
    means = np.mean(seen, axis=(2, 3))
    limits = (2 * means[1:] - means[:-1])[-3:]
    last = np.abs(limits[-1])
    doubts = np.abs(limits - limits[-1])
    is_steady = doubts.max(axis=0) < 0.25 * last
    is_dominant = (limits[-1] * means[-1] > 0.55 * np.square(seen[-1]).mean(axis=(1, 2))) & (
        doubts[-2] < 0.5 * last
    )
    return bool(((is_steady | is_dominant) & (last > floor)).any())


def _moves(fields: list[Array]) -> Array:
    """How far each doubling of n moves the block averages, and those along the diagonal."""
    blocks = np.diff([_block_means(field) for field in fields], axis=0)
    diagonals = [f.diagonal(axis1=1, axis2=2).reshape(len(f), BLOCKS, -1).mean(-1) for f in fields]
    return np.array([[*map(_rms, blocks)], [*map(_rms, np.diff(diagonals, axis=0))]]).T


def _keeps_moving(moves: Array) -> bool:
    """Whether every move is as large as the one before, or the last ones double."""
    steady, doubling = moves[1:] > 0.95 * moves[:-1], moves[-2:] > 1.7 * moves[-3:-1]
    return bool(moves[-3:].min() > _SAME and (steady.all() or doubling.all()))


@cache
def cancelling_signs(size: int) -> Array:
    """Symmetric ±1 noise that sums to zero over each pair of neighbouring rows or columns."""
    signs = np.triu(np.random.default_rng(size).choice([-1.0, 1.0], (size // 2, size // 2)), 1)
    return np.kron(signs + signs.T, [[1, -1], [-1, 1]]).astype(np.int8)


def _block_means(kernels: Array) -> Array:
    """Averages over the blocks off the diagonal, and 0 on it."""
    cells = kernels.shape[-1] // BLOCKS
    means = kernels.reshape(-1, BLOCKS, cells, BLOCKS, cells).mean(axis=(2, 4))
    return means * (1 - np.eye(BLOCKS))


def _differ(first: Array, second: Array) -> bool:
    return bool(np.abs(first - second).max() > _SAME)


def _rms(array: Array) -> float:
    return float(np.sqrt(np.mean(np.square(array))))
