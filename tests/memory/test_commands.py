from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import ctrnn
from ctrnn.cli import main
from ctrnn.files import images
from ctrnn.files.options import TableOptions
from ctrnn.files.patterns import read_cues
from ctrnn.memory.dataset import PatternDataset
from tests.memory.patterns import flip_bits, generate_grey_images, generate_patterns

PATTERNS = generate_patterns()


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    np.savetxt("patterns.csv", PATTERNS, "%d", ",")

    def run_command(line, status=0):
        with pytest.raises(SystemExit) as exit_info:
            main(line.split())
        captured = capsys.readouterr()
        assert exit_info.value.code == status, captured.err
        return captured.err if status else captured.out

    return run_command


def write_images(directory, image_arrays):
    directory.mkdir()
    for index, image in enumerate(image_arrays):
        Image.fromarray(image).save(directory / f"p{index}.png")


def test_recall_reads_and_writes_tables(run_command):
    cues = flip_bits(PATTERNS, 2).astype(str)
    cues[:, [3, 35]] = ""
    np.savetxt("cues.csv", cues, "%s", ";")
    run_command("store patterns.csv -o memory.npz")
    expected = "".join(",".join(map(str, row)) + ",STABLE\n" for row in PATTERNS)
    assert run_command("recall memory.npz cues.csv") == expected
    assert run_command("recall memory.npz cues.csv -o out.csv") == ""
    with open("out.csv") as file:
        assert file.read() == expected


def test_recall_reads_and_writes_arrays(run_command):
    np.save("images.npy", generate_grey_images())
    run_command("store images.npy -o memory.npz")
    assert run_command("recall memory.npz images.npy -o out.npy") == "STABLE\n" * 16
    np.testing.assert_array_equal(np.load("out.npy"), generate_grey_images())


@pytest.mark.parametrize("colour", [False, True])
def test_recall_reads_and_writes_image_directories(run_command, tmp_path, colour):
    image_arrays = generate_grey_images().reshape(16, 3, 4, 3) if colour else generate_grey_images()
    write_images(tmp_path / "stored", image_arrays)
    cues = np.array([Image.fromarray(image).convert("RGBA") for image in image_arrays])
    cues[:, :2] = 0  # transparent
    write_images(tmp_path / "cues", cues)
    run_command("store stored -o memory.npz")
    assert run_command("recall memory.npz cues -o out").splitlines() == [
        f"p{k}.png,STABLE" for k in range(16)
    ]
    np.testing.assert_array_equal([Image.open(f"out/p{k}.png") for k in range(16)], image_arrays)
    assert (tmp_path / "out/status.csv").exists()
    assert "would overwrite" in run_command("recall memory.npz cues -o cues", 1)
    assert "would overwrite" in run_command("store stored -o stored/p3.png", 1)


def test_recall_keeps_16_bit_levels(run_command, tmp_path):
    image_arrays = generate_grey_images().astype(np.uint16) * 15 + 7
    write_images(tmp_path / "camera", image_arrays)
    run_command("store camera -o memory.npz")
    run_command("recall memory.npz camera -o out")
    np.testing.assert_array_equal([Image.open(f"out/p{k}.png") for k in range(16)], image_arrays)


def test_recall_matches_a_series_by_name():
    table = pd.DataFrame(PATTERNS).add_prefix("bit")
    np.testing.assert_array_equal(ctrnn.store(table).recall(table.iloc[2, ::-1]).patterns, PATTERNS[2])


def test_recall_uses_small_valued_columns_beside_large_valued_ones():
    people = [[20, 2e6, 0], [35, 5.2e6, 1], [50, 5.1e6, 0], [65, 3e6, 1]]
    cues = [[50, np.nan, 0], [35, np.nan, 1], [65, np.nan, np.nan], [np.nan] * 3]
    assert ctrnn.store(people).recall(cues).patterns.tolist() == [people[row] for row in (2, 1, 3, 0)]


def test_store_accepts_labels_targets_and_add_to(run_command, tmp_path):
    header = ",".join(["who", *(f"bit{k}" for k in range(36))])
    rows = [",".join([f"name {index}", *map(str, row)]) for index, row in enumerate(PATTERNS)]
    (tmp_path / "one.csv").write_text("\n".join([header, rows[0]]))
    (tmp_path / "more.csv").write_text("\n".join([header, *rows[1:]]))
    run_command("store one.csv --label WHO -o small.npz")
    run_command("store more.csv --label who --add-to small.npz -o memory.npz")
    assert run_command("recall memory.npz patterns.csv").splitlines() == [
        f"name {k},STABLE" for k in range(16)
    ]

    write_images(tmp_path / "pictures", generate_grey_images())
    run_command("store patterns.csv --targets pictures -o album.npz")
    (tmp_path / "out").mkdir()
    run_command("recall album.npz patterns.csv -o out")
    np.testing.assert_array_equal(Image.open("out/16.png"), generate_grey_images()[15])


def test_commands_match_columns_by_name(run_command):
    table = pd.DataFrame(PATTERNS).add_prefix("bit")
    table[:9].to_csv("first.csv")
    table.iloc[9:, ::-1].to_csv("rest.csv", index=False)
    table.iloc[:, ::-1].rename(columns=str.upper).assign(note="seen").to_csv("cues.csv", index=False)
    table.iloc[:, ::-1].rename(columns={"bit7": "other"}).to_csv("renamed.csv", index=False)
    run_command("store first.csv -o first.npz")
    run_command("store rest.csv --add-to first.npz -o memory.npz")
    assert run_command("recall memory.npz cues.csv") == run_command("recall memory.npz patterns.csv")
    np.testing.assert_array_equal(ctrnn.load("memory.npz").patterns, PATTERNS)
    assert "renamed.csv has no column 'bit7'" in run_command("recall memory.npz renamed.csv", 1)


def test_images_and_file_names_recall_each_other(run_command, tmp_path):
    write_images(tmp_path / "pictures", generate_grey_images())
    (tmp_path / "pictures/p15.png").rename(tmp_path / "pictures/Rene\u0301 K.png")
    run_command("store pictures --label file -o names.npz")
    assert run_command("recall names.npz pictures/p11.png") == "p11,STABLE\n"
    run_command("store pictures --label file --reverse -o album.npz")
    (tmp_path / "label.txt").write_text("Ren\u00e9 K\n", "utf-8")
    run_command("recall album.npz label.txt -o out.png")
    np.testing.assert_array_equal(Image.open("out.png"), generate_grey_images()[15])


def test_target_vector_is_read_as_labels(run_command):
    np.save("labels.npy", np.arange(16) % 5)
    run_command("store patterns.csv --targets labels.npy -o memory.npz")
    assert run_command("recall memory.npz patterns.csv").splitlines() == [
        f"{k % 5},STABLE" for k in range(16)
    ]


def test_errors_name_the_file_or_row(run_command, tmp_path):
    (tmp_path / "empty").mkdir()
    assert "empty holds no images" in run_command("store empty -o memory.npz", 1)
    write_images(tmp_path / "mixed", [np.zeros((4, 4), np.uint8), np.zeros((4, 5), np.uint8)])
    assert "p1.png is 5×4" in run_command("store mixed -o memory.npz", 1)
    (tmp_path / "mixed/p1.png").write_text("not a picture")
    assert "p1.png cannot be read" in run_command("store mixed -o memory.npz", 1)
    assert "product is 36" in run_command("store patterns.csv --shape 5x5 -o memory.npz", 1)
    (tmp_path / "twice.csv").write_text("a,b,y\n0,1,5\n1,1,6\n0,1,7\n")
    assert "twice.csv, line 2 and twice.csv, line 4 are" in run_command(
        "store twice.csv --label y -o memory.npz", 1
    )

    (tmp_path / "blank.csv").write_text("a,b,y\n0,1,p\n1,1,\n")
    assert "line 3: the label is blank" in run_command("store blank.csv --label y -o memory.npz", 1)

    run_command("store patterns.csv -o memory.npz")
    np.savetxt("short.csv", PATTERNS[:, :30], "%d", ",")
    assert "short.csv" in run_command("recall memory.npz short.csv", 1)
    np.savetxt("coded.csv", np.vstack([PATTERNS[:1], PATTERNS[1:] > 0]), "%d", ",")
    assert "coded.csv, line 2 is in another coding" in run_command("recall memory.npz coded.csv", 1)
    ctrnn.save(ctrnn.Network.random(2), "net.npz")
    assert "ctrnn.Memory is needed" in run_command("recall net.npz patterns.csv", 1)


def test_images_are_read_as_displayed(tmp_path):
    levels = generate_grey_images()[0][:4]
    Image.fromarray(levels).convert("LA").save(tmp_path / "1.png")
    Image.fromarray(levels).convert("P").save(tmp_path / "2.BMP")
    rotation = Image.Exif()
    rotation[0x0112] = 6
    Image.fromarray(np.rot90(levels)).save(tmp_path / "10.png", exif=rotation)
    (tmp_path / "notes.txt").touch()
    with pytest.warns(UserWarning, match="notes.txt"):
        files = images.list_images(tmp_path)
    assert [file.name for file in files] == ["1.png", "2.BMP", "10.png"]
    np.testing.assert_array_equal(images.read_patterns(files), [levels] * 3)


def test_loaded_memory_matches_the_original(tmp_path):
    memory = ctrnn.store(PATTERNS > 0, list("abcd") * 4, damage=["flip:0.1"], min_margin=0.5, seed=2)
    ctrnn.save(memory, tmp_path / "memory.npz")
    loaded = ctrnn.load(tmp_path / "memory.npz")
    assert loaded.settings == memory.settings
    cues = flip_bits(PATTERNS, 12) > 0
    np.testing.assert_array_equal(loaded.recall(cues).patterns, memory.recall(cues).patterns)
    assert loaded.audit(cues=32).to_dict() == memory.audit(cues=32).to_dict()
    extended_weights = [each.add(PATTERNS[0] > 0, "a").network.input_weights for each in (loaded, memory)]
    np.testing.assert_array_equal(*extended_weights)


def test_memory_of_format_version_1_loads():
    """Never regenerate this file. It holds PATTERNS > 0, labelled a, b, c, d in turn."""
    memory = ctrnn.load(Path(__file__).with_name("memory-1.npz"))
    assert memory.recall(flip_bits(PATTERNS, 3) > 0).patterns.tolist() == list("abcd") * 4
    assert (str(memory.settings.damages[0]), memory.training.steps, memory.stored.all()) == (
        "fade:0.3",
        20,
        True,
    )
    assert (memory.dataset.names[3], memory.dataset.columns[35]) == ("pattern 3", "bit35")


def test_custom_corruption_must_be_passed_again_after_loading(tmp_path):
    def erase_half(batch, rng):
        return np.where(rng.random(batch.shape) < 0.5, np.nan, batch)

    memory = ctrnn.store(PATTERNS, damage=erase_half, steps=20)
    ctrnn.save(memory, tmp_path / "memory.npz")
    loaded = ctrnn.load(tmp_path / "memory.npz")
    assert vars(loaded.training) == vars(memory.training)
    with pytest.raises(ValueError, match="own function again"):
        loaded.add(PATTERNS[0])
    assert loaded.add(PATTERNS[0], damage=erase_half).stored.all()


@pytest.mark.slow
def test_store_writes_an_audit(run_command, tmp_path):
    assert "16 of 16 patterns are stored" in run_command(
        "store patterns.csv --shape 6x6 -o m.npz --report audit.html"
    )
    assert "Spurious attractors" in (tmp_path / "audit.html").read_text()


@pytest.mark.parametrize("option", ["", "--index"])
def test_row_numbers_are_not_read_as_values_beside_a_blank_last_column(run_command, option):
    images = generate_grey_images().reshape(16, 36)
    np.save("images.npy", images)
    pd.DataFrame(np.where(np.arange(36) < 18, images, np.nan)).to_csv("cues.csv", header=False)
    run_command("store images.npy -o memory.npz")
    run_command(f"recall memory.npz cues.csv -o out.npy {option}")
    np.testing.assert_array_equal(np.load("out.npy"), images)


@pytest.mark.parametrize("row", [0, 1, 2])
def test_entirely_blank_cue_gives_a_warning(run_command, tmp_path, row):
    cues = np.insert(PATTERNS[:2] * 1.0, row, np.nan, axis=0)
    pd.DataFrame(cues).to_csv("cues.csv", header=False, index=False)
    with pytest.warns(UserWarning, match=f"line {row + 1} is blank"):
        read_cues(tmp_path / "cues.csv", TableOptions(), PatternDataset.from_patterns(PATTERNS))
    kept = read_cues(
        tmp_path / "cues.csv", TableOptions(blank_rows=True), PatternDataset.from_patterns(PATTERNS)
    )
    np.testing.assert_equal(kept.values, cues)


def test_store_drops_the_last_column_only_if_entirely_blank(run_command, tmp_path):
    (tmp_path / "trailing.csv").write_text("1,0,1,\n0,1,1,\n1,1,0,\n")
    run_command("store trailing.csv -o memory.npz")
    assert ctrnn.load("memory.npz").patterns.shape == (3, 3)
    (tmp_path / "gaps.csv").write_text("1,0,1,\n0,1,1,1\n1,1,0,\n")
    assert "line 1, column 4: the value is missing" in run_command("store gaps.csv -o other.npz", 1)
    assert "has 4 values per row, but a cue has 3" in run_command("recall memory.npz gaps.csv", 1)
