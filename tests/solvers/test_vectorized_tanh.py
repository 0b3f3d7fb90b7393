import jax
import numpy as np

from ctrnn.solvers.loops.vectorized_tanh import compute_tanh


def test_compute_tanh_is_odd_and_accurate_to_a_few_ulps():
    sizes = np.concatenate([np.linspace(0, 25, 100_001), np.logspace(-300, 300, 6001), [np.inf, np.nan]])
    with jax.enable_x64(True):
        positive, negative = np.asarray(jax.jit(compute_tanh)(np.stack([sizes, -sizes])))
    np.testing.assert_allclose(positive, np.tanh(sizes), rtol=1e-15, atol=0)
    np.testing.assert_array_equal(negative, -positive)
