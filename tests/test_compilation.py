"""Compilation with XLA-internal options, and the fallback to plain `jax.jit`."""

import jax
import numpy as np
import pytest

from ctrnn.execution import compilation


def report_fusion(x, *, power):
    """Return x**power, and whether the trace was made with loop fusion."""
    return x**power, compilation.is_fusing_loops()


@pytest.mark.skipif(not compilation.can_tune_xla(), reason="this jaxlib release gets no XLA-internal options")
@pytest.mark.parametrize("is_rejected", [False, True])
def test_loop_fusion_is_used_unless_xla_rejects_the_options(monkeypatch, is_rejected):
    if is_rejected:
        monkeypatch.setitem(compilation._COMPILER_OPTIONS, "loops", {"an_option_that_xla_lacks": 1})
    compiled = compilation.jit_with_fallback(report_fusion, "loops", static_argnames="power")
    for _ in range(2):
        value, was_fused = compiled(np.float32(3), power=2)
        assert (value, was_fused) == (9, not is_rejected)
    assert not jax.jit(report_fusion, static_argnames="power")(np.float32(3), power=2)[1]
