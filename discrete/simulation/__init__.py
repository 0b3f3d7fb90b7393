"""Simulation of a network on sequences."""

from discrete.simulation.driver import Simulation, simulate

__all__ = ["Simulation", "simulate"]
