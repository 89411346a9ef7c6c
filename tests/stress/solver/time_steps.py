"""Adaptive implicit time steps that end on every saved time and on every break of σ and of b."""

from functools import partial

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
#: Up to this many atoms, Newton's method finds the fields. With more, they are iterated.
_DENSE = 64


class StalledError(Exception):
    """This discretisation cannot follow the problem."""


def integrate(case, labels, volumes, tolerance):
    """The state at each saved time, with an error of ``tolerance`` of the box in each step."""
    schedules, allowed = (case.noise, case.drift.schedule), tolerance * case.width
    state = volumes.start(labels.values)
    fields = labels.fields(volumes.mean(state))
    t, h, trend, saved, tries = 0.0, 1e-7 * case.times[-1], 0.0, [], 0
    longest = min(1 / s.frequency if s.swing else np.inf for s in schedules)
    breaks = (b for s in schedules for b in s.breaks if b < case.times[-1])
    for stop in sorted({*case.times, *breaks}):
        period = (t + stop) / 2
        while t < stop:
            if (tries := tries + 1) > 5000 or h < 1e-15 * max(t, 1e-3):
                raise StalledError
            h = min(h, longest, stop - t)
            stages = [partial(case.coefficients, period, moment) for moment in t + _C * h]
            with np.errstate(all="ignore"):
                step = _step(case, labels, volumes, state, fields, trend, stages, h, allowed)
            if step is None:
                h, trend = h / 4, 0.0
                continue
            new, new_fields, error = step
            if error <= allowed:
                t, trend = stop if h == stop - t else t + h, (new_fields - fields) / h
                state, fields = new, new_fields
            h *= np.clip(0.8 * (allowed / max(error, 1e-300)) ** 0.25, 0.2, 4)
        if stop in case.times:
            saved.append(state)
    return saved


def _step(case, labels, volumes, state, start_fields, trend, stages, h, allowed):
    """The new state, its fields and its error; None if a stage does not converge."""
    tau, changes, stage, newton = h / 4, np.empty((5, state.size)), state, None
    for k, coefficients in enumerate(stages):
        known = state + (_A[k, :k] @ changes[:k]).reshape(state.shape)
        fields = start_fields + trend * _C[k] * h
        for _ in range(12):
            stage = volumes.implicit(known, stage, *coefficients(fields), tau)
            means = volumes.mean(stage)
            if not np.isfinite(means).all():
                return None
            correction = (labels.fields(means) - fields).ravel()
            if len(means) <= _DENSE:
                if newton is None:
                    nudge = 1e-7 * case.width / min(tau, 1)
                    nudged = map(coefficients, fields + nudge * np.eye(len(fields))[..., None])
                    moved = [volumes.mean(volumes.implicit(known, stage, *c, tau)) for c in nudged]
                    newton = _inverse_jacobian(labels, means, (moved - means) / nudge)
                correction = newton @ correction
            fields = fields + correction.reshape(fields.shape)
            if min(tau, 1) * _rms(correction) < allowed / 100:
                break
        else:
            return None
        trend = (fields - start_fields) / (_C[k] * h)
        changes[k] = 4 * (stage - known).ravel()
    error = (_ERROR @ changes).reshape(state.shape)
    local_times = np.abs(error[:, -2:]) / np.maximum(1, stage[:, -2:] / case.width)
    errors = volumes.distance(error) + local_times.sum(axis=1)
    if not max(case.noise.levels):
        # No stage sees a point leave a wall early in the step, so all its way counts as error.
        errors += np.isin(state[:, 0], case.box) * volumes.distance(stage - state)
    return stage, fields, _rms(errors)


def _inverse_jacobian(labels, means, response):
    """Of fields - labels.fields(means(fields)). A complex step differentiates the polynomials."""
    slopes = labels.fields(means + 1e-30j * np.eye(len(means))).imag * 1e30
    slopes = np.tile(slopes.reshape(len(means), -1).T, len(response))
    return np.linalg.inv(np.eye(response.size) - slopes * np.nan_to_num(response).ravel())


def _rms(values):
    return np.sqrt(values @ values / len(values))
