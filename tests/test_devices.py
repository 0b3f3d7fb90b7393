"""A batch sharded over devices, or over processes on loopback, gives the same result as on one device."""

import os
import socket
import subprocess
import sys

import numpy as np
import pytest

import ctrnn
from ctrnn.execution import devices

COMPARISON_PROGRAM = """
import numpy as np, ctrnn
assert jax.device_count() == {count}
net = ctrnn.Network([[4.2, 3.6], [-0.7, 0.7]], bias=[-0.41, 0.36])
contractive, u = ctrnn.Network.random(2), np.random.default_rng(0).standard_normal((7, 2))
starts = [[0.76, -0.52]] * 6 + [[0.71, -0.52]]
for compute in [
    lambda **options: ctrnn.simulate(contractive, [0, 1, 2], u=u, **options).x,
    lambda **options: ctrnn.relax(net, x0=starts, throw=False, **options).status,
    lambda **options: ctrnn.gradient(contractive, u, u[::-1], **options).weights,
    lambda **options: ctrnn.train(contractive, u, u / 3, epochs=3, batch_size=4, **options).network.weights,
]:
    np.testing.assert_allclose(compute(devices="all"), compute(), atol=1e-7)
"""


def start_process(local_device_count, program):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(local_device_count)}
    return subprocess.Popen([sys.executable, "-c", "import jax\n" + program], env=environment)


@pytest.mark.slow
def test_three_devices_match_one_device():
    assert start_process(3, COMPARISON_PROGRAM.format(count=3)).wait() == 0


@pytest.mark.slow
def test_two_processes_match_one_device():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    initialize = "jax.distributed.initialize({0!r}, 2, {1}, coordinator_bind_address={0!r})"
    hosts = [
        start_process(2, initialize.format(address, rank) + COMPARISON_PROGRAM.format(count=4))
        for rank in (0, 1)
    ]
    try:
        assert [host.wait(timeout=600) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()


@pytest.mark.slow
def test_large_batch_runs_in_chunks(monkeypatch):
    net = ctrnn.Network.random(2, activation=lambda drive: drive / (1 + drive**2))
    u = np.random.default_rng(0).standard_normal((21, 2))
    expected, chunk_sizes = ctrnn.relax(net, u=u).x, set()
    pad_rows = devices.pad_rows
    monkeypatch.setattr(devices, "CHUNK_BYTES", 2048)
    monkeypatch.setattr(
        devices, "pad_rows", lambda array, size: chunk_sizes.add(size) or pad_rows(array, size)
    )
    np.testing.assert_allclose(ctrnn.relax(net, u=u).x, expected, atol=1e-8)
    assert max(chunk_sizes) < 8
