"""Matching the labels of pandas objects to a network's units, without importing pandas."""

from typing import Any

Labels = tuple[str, ...] | None


def get_labels(value: Any, axis: int = -1) -> Labels:
    """Return the labels along an axis of a Series or DataFrame, as strings like those of a CSV header."""
    is_labelled = hasattr(value, "iloc") and hasattr(value, "axes")
    return tuple(map(str, value.axes[axis])) if is_labelled else None


def get_names(value: Any, axis: int = -1) -> Labels:
    """Return the labels, or None if they are pandas' default 0, 1, 2, ..."""
    labels = get_labels(value, axis)
    return None if labels is None or _is_default(labels) else labels


def _is_default(labels: tuple[str, ...]) -> bool:
    return all(label == str(index) for index, label in enumerate(labels))


def find_order(name: str, labels: Labels, expected: Labels) -> list[int] | None:
    """Return the index in `labels` of each expected label, or None to read the argument by position.

    Raises:
        ValueError: If some labels match and others do not, and a matching one is out of position.
    """
    if labels is None or expected is None or len(labels) != len(expected):
        return None
    expected_set = set(expected)
    if all(
        label == expected_label or label not in expected_set
        for label, expected_label in zip(labels, expected, strict=True)
    ):
        return None
    indices = {label: index for index, label in enumerate(labels)}
    if indices.keys() != expected_set or len(expected_set) < len(expected):
        if _is_default(labels):
            return None
        raise ValueError(
            f"the labels of {name} must be the network's, {list(expected[:8])}, in any order; "
            f"got {list(labels[:8])}. To read it by position, remove the labels"
        )
    return [indices[label] for label in expected]


def align_labels(name: str, value: Any, expected: Labels, axis: int = -1) -> Any:
    """Reorder one axis of a pandas object to the `expected` labels. Other values are returned unchanged."""
    if expected is None:
        return value
    if isinstance(value, list | tuple) and axis == -1:
        return [align_labels(name, row, expected) for row in value]
    order = find_order(name, get_labels(value, axis), expected)
    return value if order is None else value.take(order, axis=axis % value.ndim)
