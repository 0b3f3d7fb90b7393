"""Every solver that Diffrax exports either agrees with `diffeqsolve` or is rejected."""

import inspect

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import pytest

import ctrnn

NET = ctrnn.Network([[0.4, -0.9], [0.7, 0.2]])
TIMES, STEP = np.array([0.5, 1.0, 1.5]), 1 / 64
SOLVER_NAMES = [
    name
    for name, value in vars(diffrax).items()
    if inspect.isclass(value)
    and issubclass(value, diffrax.AbstractSolver)
    and not name.startswith("Abstract")
]


def build_solver(name):
    if name == "HalfSolver":
        return diffrax.HalfSolver(diffrax.Heun())
    if issubclass(getattr(diffrax, name), diffrax.AbstractImplicitSolver):
        return getattr(diffrax, name)(root_finder=optimistix.Newton(1e-12, 1e-12))
    return getattr(diffrax, name)()


def compute_input(t):
    return jnp.array([0.5, jnp.sin(3 * t)])


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name != "LeapfrogMidpoint")) for name in SOLVER_NAMES],
)
def test_fixed_steps_agree_with_diffeqsolve(name):
    solver = build_solver(name)
    terms = diffrax.ODETerm(lambda t, x, _: jnp.tanh(NET.weights @ x + compute_input(t)) - x)
    if solver.term_structure == diffrax.KenCarp3.term_structure:
        terms = diffrax.MultiTerm(diffrax.ODETerm(lambda t, x, _: 0 * x), terms)
    elif solver.term_structure not in (diffrax.AbstractTerm, diffrax.ODETerm):
        with pytest.raises(ValueError, match="several parts"):
            ctrnn.simulate(NET, TIMES, solver=solver, dt=STEP)
        return
    with jax.enable_x64(True):
        saveat = diffrax.SaveAt(ts=TIMES)
        expected = diffrax.diffeqsolve(
            terms, solver, TIMES[0], TIMES[-1], STEP, jnp.zeros(2), saveat=saveat
        ).ys
    np.testing.assert_allclose(
        ctrnn.simulate(NET, TIMES, u=compute_input, solver=solver, dt=STEP).x, expected, atol=1e-10
    )
