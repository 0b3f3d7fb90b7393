"""Rejection of keywords that belong to another objective or method."""


def reject_keywords(context: str, **is_given: bool) -> None:
    """Raise ValueError that names each keyword that was given but has no meaning for `context`."""
    if names := [name for name, value in is_given.items() if value]:
        raise ValueError(f"{', '.join(names)} cannot be used with {context}")
