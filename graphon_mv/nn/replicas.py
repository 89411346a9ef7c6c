"""Replicas of a finite network that take P ← clip(P - τ·rate·(n·∂R/∂P + decay·P) + σ√τ·Z)."""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphon_mv.errors import CallError, UndefinedError
from graphon_mv.native.lanes import HAS_WIDE_REGISTERS
from graphon_mv.native.thin_products import LARGE, ThinProducts
from graphon_mv.nn.kinds import Edges, Parameter
from graphon_mv.nn.network import Start, require_grad
from graphon_mv.optim.parameter_step import NO_WALLS
from graphon_mv.stepping import devices
from graphon_mv.stepping.entry_step import Entries
from graphon_mv.stepping.matrix_step import named_scheme


@dataclass(frozen=True)
class Method:
    """How a network is trained: `train`'s arguments of these names, once checked."""

    step: float
    batch: int | None
    noise: str
    scheme: str
    dtype: torch.dtype
    device: torch.device

    def place(self, tensor: Tensor) -> Tensor:
        """``tensor`` on the device, and in the dtype unless it holds whole numbers."""
        return tensor.to(self.device, self.dtype if tensor.is_floating_point() else tensor.dtype)


class Replicas:
    """``count`` networks from one ``start``, each with its own entries, noise and minibatches.

    ``data`` is the network's, as `Method.place` gives it.
    """

    def __init__(
        self,
        start: Start,
        data: Sequence[Tensor],
        method: Method,
        count: int,
        rng: np.random.Generator,
    ) -> None:
        self._start, self._data, self._method, self._count = start, data, method, count
        self._for_batches, *streams = rng.spawn(1 + len(start.trained))
        self._frozen = {name: method.place(tensor) for name, tensor in start.frozen.items()}
        self._moving = {
            name: _Moving(each, method, count, stream)
            for (name, each), stream in zip(start.trained.items(), streams, strict=True)
        }
        self._is_batched, self.done = count > 1, 0
        # Watching for thin products costs a little on every operation.
        is_large = any(each.start.numel() >= LARGE for each in start.trained.values())
        is_thin = is_large and HAS_WIDE_REGISTERS and devices.has_loops(method.device)
        self._products = ThinProducts if is_thin else nullcontext

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        """Each replica's ``p``, whose tensors move on with the run."""
        for k in range(self._count):
            own = {name: each.entries.x[k] for name, each in self._moving.items()}
            yield self._start.tensors(self._frozen | own)

    def run_to(self, iteration: int, bar: Any) -> None:
        """Step until ``iteration`` steps are done."""
        period = devices.steps_between_checks(self._method.device)
        for k in range(self.done, iteration):
            for each, gradient in zip(self._moving.values(), self._gradients(), strict=True):
                each.advance(gradient, k)
            if k % period == 0 or k + 1 == iteration:
                self._require_finite(k)
            bar.update()
        self.done = iteration

    @torch.enable_grad()
    def _gradients(self) -> Sequence[Tensor]:
        # Without an axis for replicas, autograd does not copy a kernel's gradient into one.
        leaves = {
            name: (each.entries.x if self._count > 1 else each.entries.x[0]).detach()
            for name, each in self._moving.items()
        }
        inputs = [leaf.requires_grad_() for leaf in leaves.values()]
        loss = require_grad(self._total_loss(leaves, self._batches()))
        return torch.autograd.grad(loss, inputs, materialize_grads=True)

    def _total_loss(self, leaves: dict[str, Tensor], batches: list[Tensor] | None) -> Tensor:
        if self._count == 1:
            with self._products():
                return self._loss(leaves, batches and [rows[0] for rows in batches])
        if self._is_batched:
            try:
                return torch.vmap(self._loss, (0, batches and 0))(leaves, batches).sum()
            except CallError:  # vmap cannot follow every loss. A faulty one fails again below.
                self._is_batched = False
        replicas = zip(*(leaf.unbind() for leaf in leaves.values()), strict=True)
        losses = [
            self._loss(dict(zip(leaves, own, strict=True)), batches and [b[k] for b in batches])
            for k, own in enumerate(replicas)
        ]
        return torch.stack(losses).sum()

    def _loss(self, trained: dict[str, Tensor], rows: Sequence[Tensor] | None) -> Tensor:
        p = self._start.tensors(self._frozen | trained)
        return self._start.network.value(p, rows or self._data)

    def _batches(self) -> list[Tensor] | None:
        """Distinct rows for each replica, drawn afresh. None stands for all the rows."""
        size, rows = self._method.batch, self._start.network.rows
        if size is None or size >= rows:
            return None
        draw = self._for_batches.choice
        chosen = np.array([draw(rows, size, False, shuffle=False) for _ in range(self._count)])
        index = torch.from_numpy(chosen).to(self._method.device)
        return [part[index] for part in self._data]

    def _require_finite(self, k: int) -> None:
        for name, each in self._moving.items():
            if not each.entries.stayed_finite():
                tau = self._method.step
                raise UndefinedError(
                    f"The gradient of {name!r} turned NaN or infinite by iteration {k} "
                    f"(t = {k * tau:g}).",
                    f"Shorten step={tau:g} or scale the data, and check that the loss is "
                    "differentiable there.",
                )


class _Moving:
    """One parameter of all the replicas, and its step."""

    def __init__(
        self, parameter: Parameter, method: Method, count: int, rng: np.random.Generator
    ) -> None:
        start, sigma = parameter.start.expand(count, *parameter.start.shape), 0.0
        scheme = named_scheme("projection", "gaussian", NO_WALLS, False)
        if isinstance(parameter, Edges):
            sigma, spread = parameter.sigma, parameter.spread
            scheme = named_scheme(method.scheme, method.noise, parameter.box, bool(sigma))
            if spread:
                start = start.add(torch.from_numpy(rng.uniform(-1, 1, start.shape)), alpha=spread)
        x = start.to(method.device, method.dtype, copy=True).contiguous()
        self.entries = Entries(x, scheme, rng)
        self._pieces = scheme.rule.pieces(method.step, sigma, scheme.box[1] - scheme.box[0])
        dt = method.step / self._pieces
        rate = dt * parameter.rate
        #: The factors on the gradient, on the noise and on P.
        self._factors = rate * parameter.scale, sigma * math.sqrt(dt), rate * parameter.decay

    def advance(self, gradient: Tensor, step: int) -> None:
        for piece in range(self._pieces):
            self.entries.advance(gradient, step * self._pieces + piece, *self._factors)
