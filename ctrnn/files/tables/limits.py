"""Size limits for tables."""

from ctrnn.core.atomic import PathLike

MAX_BYTES = 2**30
MAX_CELLS = 100_000_000
MAX_ROWS = 20_000_000
MAX_COLUMNS = 1_000_000


def validate_size(path: PathLike, amount: int, limit: int, unit: str) -> None:
    """Reject a file whose `amount`, counted in `unit`, exceeds `limit`."""
    if amount > limit:
        raise ValueError(f"{path} is too large: the limit is {limit:,} {unit}")
