"""Adaptive implicit time steps that end on every saved time and on every break of σ."""

import numpy as np

#: The L-stable SDIRK method of order 4 of Hairer and Wanner, and its distance from one of order 3.
_A = np.array(
    [
        [1 / 4, 0, 0, 0, 0],
        [1 / 2, 1 / 4, 0, 0, 0],
        [17 / 50, -1 / 25, 1 / 4, 0, 0],
        [371 / 1360, -137 / 2720, 15 / 544, 1 / 4, 0],
        [25 / 24, -49 / 48, 125 / 16, -85 / 12, 1 / 4],
    ]
)
_ERROR = _A[-1] - [59 / 48, -17 / 96, 225 / 32, -85 / 12, 0]
_C = _A.sum(axis=1)
#: Up to this many atoms, Newton's method finds the force. With more, it is iterated.
_DENSE = 64


class StalledError(Exception):
    """This discretisation cannot follow the problem."""


def integrate(case, labels, volumes, tolerance):
    """The state at each saved time, with an error of ``tolerance`` of the box in each step."""
    noise, allowed = case.noise, tolerance * case.width
    state = volumes.start(labels.values)
    force = labels.force(volumes.mean(state))
    t, h, trend, saved, tries = 0.0, 1e-7 * case.times[-1], 0.0, [], 0
    longest = 1 / noise.frequency if noise.swing else np.inf
    for stop in sorted({*case.times, *(b for b in noise.breaks if b < case.times[-1])}):
        level = noise.level((t + stop) / 2)
        while t < stop:
            if (tries := tries + 1) > 5000 or h < 1e-15 * max(t, 1e-3):
                raise StalledError
            h = min(h, longest, stop - t)
            diffusions = (level * noise.factor(t + _C * h)) ** 2 / 2
            with np.errstate(all="ignore"):
                step = _step(case, labels, volumes, state, force, trend, diffusions, h, allowed)
            if step is None:
                h, trend = h / 4, 0.0
                continue
            new, new_force, error = step
            if error <= allowed:
                t, trend = stop if h == stop - t else t + h, (new_force - force) / h
                state, force = new, new_force
            h *= np.clip(0.8 * (allowed / max(error, 1e-300)) ** 0.25, 0.2, 4)
        if stop in case.times:
            saved.append(state)
    return saved


def _step(case, labels, volumes, state, start_force, trend, diffusions, h, allowed):
    """The new state, its force and its error; None if a stage does not converge."""
    tau, changes, stage, newton = h / 4, np.empty((5, state.size)), state, None
    for k, diffusion in enumerate(diffusions):
        known = state + (_A[k, :k] @ changes[:k]).reshape(state.shape)
        force = start_force + trend * _C[k] * h
        for _ in range(12):
            stage = volumes.implicit(known, stage, force, diffusion, tau)
            means = volumes.mean(stage)
            if not np.isfinite(means).all():
                return None
            correction = labels.force(means) - force
            if len(means) <= _DENSE:
                if newton is None:
                    nudge = 1e-7 * case.width / min(tau, 1)
                    moved = volumes.implicit(known, stage, force + nudge, diffusion, tau)
                    newton = _inverse_jacobian(labels, means, (volumes.mean(moved) - means) / nudge)
                correction = newton @ correction
            force = force + correction
            if min(tau, 1) * _rms(correction) < allowed / 100:
                break
        else:
            return None
        trend = (force - start_force) / (_C[k] * h)
        changes[k] = 4 * (stage - known).ravel()
    error = (_ERROR @ changes).reshape(state.shape)
    local_times = np.abs(error[:, -2:]) / np.maximum(1, stage[:, -2:] / case.width)
    return stage, force, _rms(volumes.distance(error) + local_times.sum(axis=1))


def _inverse_jacobian(labels, means, response):
    """Of force - labels.force(means(force)). A complex step differentiates the polynomial."""
    slopes = labels.force(means + 1e-30j * np.eye(len(means))).imag.T * 1e30
    return np.linalg.inv(np.eye(len(means)) - slopes * np.nan_to_num(response))


def _rms(values):
    return np.sqrt(values @ values / len(values))
