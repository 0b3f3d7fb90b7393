import io
import json
import os
import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest

import ctrnn
from ctrnn.core.atomic import write_atomically
from ctrnn.files import arrays
from ctrnn.files.archive import read_archive, write_archive


@pytest.fixture
def saved_path(tmp_path):
    ctrnn.save(ctrnn.Network.random(3), tmp_path / "net.npz")
    return tmp_path / "net.npz"


def modify_archive(path, header=None, **changes):
    members = dict(np.load(path))
    members["almeida"] = np.bytes_(json.dumps(json.loads(members["almeida"].item()) | (header or {})))
    np.savez(path, **members | changes)


@pytest.mark.parametrize(
    "options",
    [
        {"inputs": [2, 0], "outputs": [1], "tau": [1, 2, 3], "activation": "relu"},
        {"input_weights": np.ones((3, 2)), "readout": np.ones((1, 3)), "form": "activation", "bias": 0.1},
        {"inputs": []},
    ],
)
def test_network_round_trip_is_exact(tmp_path, options):
    net = ctrnn.Network.random(3, **options)
    ctrnn.save(net, tmp_path / "no extension")
    loaded = ctrnn.load(tmp_path / "no extension")
    assert jax.tree.structure(loaded) == jax.tree.structure(net)
    jax.tree.map(np.testing.assert_array_equal, loaded, net)


def test_network_of_format_version_1_loads():
    net = ctrnn.load(Path(__file__).with_name("network-1.npz"))
    assert (net.activation, net.form, list(net.inputs), net.outputs) == ("logistic", "activation", [1], None)
    np.testing.assert_equal(
        [net.weights, net.bias, net.tau, net.readout], [[[0.5, -1], [2, 0]], [0.25, -0.5], [0.1, 1], [[3, 4]]]
    )


def test_archive_round_trip_with_conflicting_keys(tmp_path):
    contents = {"a/b": np.ones(2), "a_b": np.zeros(1), "file": np.ones(1), "é": [1, None, {"x": np.eye(2)}]}
    write_archive(tmp_path / "a.npz", "example", contents)
    np.testing.assert_equal(read_archive(tmp_path / "a.npz", {"example": dict}), contents)


def test_save_rejects_a_custom_activation(tmp_path):
    with pytest.raises(ValueError, match="custom activation"):
        ctrnn.save(ctrnn.Network([[1.0]], activation=jax.numpy.sin), tmp_path / "net.npz")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("header", "changes", "message"),
    [
        ({"version": 4}, {}, "version 4, which is newer.*upgrade"),
        ({"kind": "discrete.Model"}, {}, "holds a discrete.Model"),
        ({"contents": {"weights": {"$array": "gone"}}}, {}, "corrupt: it lacks 'gone'"),
        ({"contents": [1]}, {}, "corrupt"),
        ({"contents": {"labels": [1]}}, {}, "corrupt"),
        ({}, {"tau": np.zeros(3)}, "corrupt: tau must be positive"),
        ({}, {"weights": np.array([{}])}, "pickled"),
    ],
)
def test_load_rejects_a_modified_file(saved_path, header, changes, message):
    modify_archive(saved_path, header, **changes)
    with pytest.raises(ValueError, match=message):
        ctrnn.load(saved_path)


def test_load_rejects_truncated_and_plain_npz_files(saved_path):
    data = saved_path.read_bytes()
    for length in range(0, len(data), 97):
        saved_path.write_bytes(data[:length])
        with pytest.raises(ValueError, match=r"net\.npz is truncated"):
            ctrnn.load(saved_path)
    np.savez(saved_path, weights=np.eye(2))
    with pytest.raises(ValueError, match="not a saved network"):
        ctrnn.load(saved_path)


def test_load_rejects_an_oversized_declared_shape(saved_path):
    array_header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        array_header, {"descr": "<f8", "fortran_order": False, "shape": (10**6,) * 2}
    )
    with zipfile.ZipFile(saved_path, "a") as archive:
        archive.writestr("more.npy", array_header.getvalue())
    with pytest.raises(ValueError, match="declares an array of shape"):
        ctrnn.load(saved_path)


def test_load_rejects_a_high_compression_ratio(saved_path, monkeypatch):
    monkeypatch.setattr(arrays, "ALWAYS_ALLOWED_BYTES", 1000)
    np.savez_compressed(saved_path, **np.load(saved_path), more=np.zeros(10**5))
    with pytest.raises(ValueError, match="would decompress to"):
        ctrnn.load(saved_path)


def test_interrupted_write_keeps_the_existing_file(saved_path):
    def interrupt_write():
        with write_atomically(saved_path) as file:
            file.write(b"half")
            raise KeyboardInterrupt

    before = saved_path.read_bytes()
    with pytest.raises(KeyboardInterrupt):
        interrupt_write()
    assert saved_path.read_bytes() == before
    assert list(saved_path.parent.iterdir()) == [saved_path]


@pytest.mark.skipif(os.name != "posix", reason="needs links and modes")
def test_atomic_write_keeps_links_and_permissions(saved_path):
    saved_path.chmod(0o600)
    link = saved_path.with_name("link")
    link.symlink_to(saved_path)
    with write_atomically(link) as file:
        file.write(b"new")
    assert link.is_symlink()
    assert saved_path.read_bytes() == b"new"
    assert saved_path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("convert", [lambda field: field, lambda field: field.discretize(0.1)])
def test_save_rejects_vector_fields_and_maps(tmp_path, convert):
    system = convert(ctrnn.VectorField(lambda x, u, parameters: -x, 2))
    with pytest.raises(ValueError, match=f"{type(system).__name__} cannot be saved.*parameters"):
        ctrnn.save(system, tmp_path / "system.npz")
    assert not list(tmp_path.iterdir())
