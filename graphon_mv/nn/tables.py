"""A data set's inputs and targets, as people hold them, turned into standardised tensors."""

from typing import Any

import numpy as np
import pandas as pd

from graphon_mv import checks
from graphon_mv.checks import Array

TASKS = "regression", "classification"
#: Whole numbers with at most this many values are taken for classes.
_FEW_CLASSES = 20


class Standardised:
    """The map that gives each column of some numbers mean 0 and variance 1."""

    def __init__(self, values: Array) -> None:
        self.mean, spread = values.mean(axis=0), values.std(axis=0)
        # A column that is constant up to rounding becomes 0, and so stays unread on new data.
        self.scale = np.where(spread > 1e-13 * np.abs(self.mean), spread, 0)

    def __call__(self, values: Array) -> Array:
        return (values - self.mean) / np.where(self.scale, self.scale, np.inf)

    def undone(self, values: Array) -> Array:
        """The inverse map."""
        return values * self.scale + self.mean


class Inputs:
    """Reads rows as the training inputs were read. Text and categories get a column a value."""

    def __init__(self, inputs: Any) -> None:
        self._columns: list[Any] | None = None
        self._levels: dict[Any, pd.Index] = {}
        if isinstance(inputs, pd.DataFrame):
            self._columns = list(inputs.columns)
            if inputs.columns.has_duplicates:
                raise ValueError(f"inputs repeats a column's name: {checks.brief(self._columns)}.")
            self._levels = {
                name: pd.Index(column.dropna().unique().tolist())
                for name, column in inputs.infer_objects().items()
                if column.dtype.kind == "O"
            }
        numbers = self._numbers(inputs)
        self._standardised = Standardised(numbers)
        #: The training inputs: standardised, and as they were up to rounding.
        self.values = self._standardised(numbers)
        self.given = numbers.astype(np.float32)

    def __call__(self, inputs: Any) -> Array:
        """New rows, standardised. One row may come by itself."""
        count = self.values.shape[1]
        if isinstance(inputs, pd.Series) and set(inputs.index) >= {*(self._columns or [None])}:
            inputs = inputs.to_frame().T
        numbers = self._numbers(inputs)
        numbers = numbers.reshape(1, -1) if numbers.size == count else numbers
        if numbers.shape[1] != count or (self._levels and not isinstance(inputs, pd.DataFrame)):
            wanted = f"the columns {checks.brief(self._columns)}" if self._levels else count
            raise ValueError(
                f"inputs has {numbers.shape[1]} numbers a row, but the network reads {wanted}."
            )
        return self._standardised(numbers)

    def _numbers(self, inputs: Any) -> Array:
        if self._columns is None or not isinstance(inputs, pd.DataFrame):
            return _rows("inputs", inputs)
        if missing := [name for name in self._columns if name not in inputs]:
            raise ValueError(f"inputs lacks the columns {checks.brief(missing)}.")
        parts = [self._column(name, inputs[name]) for name in self._columns]
        return _rows("inputs", np.hstack(parts) if parts else [])

    def _column(self, name: Any, column: pd.Series) -> Array:
        if name not in self._levels:
            return _rows(f"inputs[{name!r}]", column)
        codes = self._levels[name].get_indexer(column.tolist())
        if (codes < 0).any():
            raise ValueError(
                f"inputs[{name!r}] holds {column.iloc[codes.argmin()]!r}, which is not among its "
                f"training values {checks.brief(list(self._levels[name]))}. Drop or fill that row."
            )
        return codes[:, None] == np.arange(len(self._levels[name]))


class Targets:
    """``values`` are standardised columns, or else the places in ``classes``, which are sorted."""

    def __init__(self, targets: Any, task: str | None) -> None:
        if checks.is_instance(targets, "torch", "Tensor"):
            targets = targets.numpy(force=True)
        is_column = isinstance(targets, pd.DataFrame) and targets.shape[1] == 1
        given = targets.iloc[:, 0] if is_column else targets
        self.task = _task(given) if task is None else checks.choice("task", task, TASKS)
        self.shape, self.classes = np.shape(targets)[1:], None
        if self.task == "regression":
            numbers = _rows("targets", targets)
            self.standardised = Standardised(numbers)
            self.values, self.outputs = self.standardised(numbers), numbers.shape[1]
            self.given = numbers.astype(np.float32)
            return
        labels = np.asarray(given)
        if not labels.ndim or labels.size != len(labels) or pd.isna(labels).any():
            raise ValueError(
                f"targets must hold one class for each row, with none missing, got shape "
                f"{labels.shape}: {checks.brief(targets)}. For one-hot rows pass their argmax."
            )
        self.values, self.classes = pd.factorize(labels.ravel(), sort=True)
        self.given, self.outputs = self.values, len(self.classes)
        if self.outputs < 2:
            raise ValueError(f"targets holds only the class {self.classes}. It takes two or more.")


def _task(targets: Any) -> str:
    """Text, truth values, categories and a few whole numbers are classes."""
    values = np.asarray(targets)
    kind = pd.api.types.infer_dtype(values.ravel())
    is_category = isinstance(getattr(targets, "dtype", None), pd.CategoricalDtype)
    if is_category or kind in ("string", "bytes", "boolean"):
        return "classification"
    if kind != "integer" or values.size != len(np.atleast_1d(values)):
        return "regression"
    distinct = pd.unique(values.ravel())
    if len(distinct) <= _FEW_CLASSES:
        return "classification"
    if distinct.min() in (0, 1) and np.ptp(distinct) < len(distinct):
        raise ValueError(
            f"targets holds the whole numbers {distinct.min()} to {distinct.max()}, which may be "
            "classes or counts. Pass task='classification' or task='regression'."
        )
    return "regression"


def _rows(name: str, value: Any) -> Array:
    """Finite numbers, of shape (rows, columns). A row may be a number, or an image."""
    array = checks.real_array(name, value)
    if not array.ndim or not array.size:
        raise ValueError(f"{name} must have a row for each example, got shape {array.shape}.")
    array = array.reshape(len(array), -1)
    if not np.isfinite(array).all():
        row, column = np.argwhere(~np.isfinite(array))[0]
        raise ValueError(f"{name} is {array[row, column]} in row {row}. Drop or fill such rows.")
    return array
