"""The long-term behaviour of a system: equilibria, slow points, attractors and basins."""

from ctrnn.analysis.attractor_result import Attractor
from ctrnn.analysis.attractors import attractor
from ctrnn.analysis.basin_sampling import Basins, basins
from ctrnn.analysis.equilibrium_search import Equilibria, equilibria
from ctrnn.analysis.speed_minima import SlowPoints, slow_points

__all__ = [
    "Attractor",
    "Basins",
    "Equilibria",
    "SlowPoints",
    "attractor",
    "basins",
    "equilibria",
    "slow_points",
]
