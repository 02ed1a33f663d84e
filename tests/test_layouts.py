"""The layouts that --target takes."""

import io
import json
import shutil
import tarfile
import zipfile

import numpy as np
import pytest
from PIL import Image

from gtdp_jax import cli
from gtdp_jax.data_pipelines import archives, layouts, targets
from gtdp_jax.data_pipelines.dataset import DataError
from gtdp_jax.tasks import trial
from tests.helpers import TINY_GTDP, write_photos

SIZE = (8, 8, 3)


def prepare(target, *flags):
    return trial.prepare(cli.parse([*TINY_GTDP, "--target", str(target), *flags]))


def write_boxed(path, level):
    """A black photo with a square of this grey level at left 40, top 8, of side 24."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.zeros((48, 80), np.uint8)
    pixels[8:32, 40:64] = level
    Image.fromarray(pixels).save(path, quality=100)


def as_windows_saves(path):
    lines = [line.replace(" ", "\t", 1) for line in path.read_text().splitlines()]
    path.write_bytes(("\r\n" + " \r\n\r\n".join(lines) + "\r\n").encode("utf-8-sig"))


@pytest.fixture
def epfl(tmp_path):
    for sequence in 1, 2:
        for frame in range(1, 7):
            write_boxed(tmp_path / f"tripod_seq_{sequence:02d}_{frame:03d}.jpg", 30 * frame)
        (tmp_path / f"bbox_{sequence:02d}.txt").write_text("40.0 14.0 24.0 12.0\n" * 6)
    lines = ["2 80 48", "6 6", "tripod_seq_%02d_%03d.jpg", "bbox_%02d.txt", "5 4", "1 2", "1 -1"]
    (tmp_path / "tripod-seq.txt").write_text("\n".join(lines))
    return tmp_path


@pytest.fixture
def cub(tmp_path):
    names = [f"00{1 + n // 3}.{('Red Hen', 'Owl')[n // 3]}/bird {n}.jpg" for n in range(6)]
    for number, name in enumerate(names):
        write_boxed(tmp_path / "images" / name, 40 * (number + 1))
    for file, cells in {
        "images.txt": names,
        "classes.txt": ["001.Red Hen", "002.Owl", "003.Absent"],
        "image_class_labels.txt": [1, 1, 1, 2, 2, 2],
        "bounding_boxes.txt": ["46 8 12 24"] * 6,
    }.items():
        (tmp_path / file).write_text("".join(f"{n} {cell}\n" for n, cell in enumerate(cells, 1)))
    return tmp_path


def test_epfl_gives_one_turn_with_angles_cropped_around_the_box(epfl):
    car = layouts.objects(epfl, SIZE)["tripod_seq_02"]()
    assert car.angles.tolist() == [90, 0, 270, 180]
    assert [np.unique(view).tolist() for view in car.images] == [[30], [60], [90], [120]]
    assert car.distance_to(car.angles == 0).tolist() == [90, 0, 90, 180]
    for table in epfl.glob("*.txt"):
        as_windows_saves(table)
    assert layouts.objects(epfl, SIZE)["tripod_seq_02"]().digest == car.digest


def test_cub_gives_a_species_cropped_around_the_box(cub):
    species = layouts.objects(cub, SIZE)
    assert list(species) == ["001.Red Hen", "002.Owl"]
    owl = species["002.Owl"]()
    assert [np.unique(view).tolist() for view in owl.images] == [[160], [200], [240]]
    for table in cub.glob("*.txt"):
        as_windows_saves(table)
    assert layouts.objects(cub, SIZE)["002.Owl"]().digest == owl.digest
    for name in "2", "owl", "002.Owl":
        assert prepare(cub, "--object", name, "--known-views=1").case.target.name == "002.Owl"


def test_cubs_own_tables_are_read(real_data, tmp_path):
    shutil.copytree(real_data / "cub_metadata", tmp_path / "cub", copy_function=shutil.copyfile)
    (tmp_path / "cub").chmod(0o700)
    (tmp_path / "cub/images").mkdir()
    species = layouts.objects(tmp_path / "cub", SIZE)
    with pytest.raises(DataError, match=r"Laysan_Albatross_\d+_\d+\.jpg \(No such file"):
        species["002.Laysan_Albatross"]()


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("bounding_boxes.txt", "2 46 8", "2 46,5 8", r"line 2 of .*bounding_boxes\.txt"),
        ("bounding_boxes.txt", "2 46 8", "2 nan 8", "line 2 of"),
        ("bounding_boxes.txt", "2 46 8", "2 460 8", r"bird 1\.jpg \(its box"),
        ("bounding_boxes.txt", "2 46 8", "1 47 8", "second value"),
        ("bounding_boxes.txt", "2 46 8", "9 46 8", "no line for image 2"),
        ("image_class_labels.txt", "2 1", "2 7", "label 7"),
        ("images.txt", "2 001", "2 ../001", "outside images/"),
    ],
)
def test_bad_tables_are_named(cub, file, old, new, cause):
    (cub / file).write_text((cub / file).read_text().replace(old, new))
    with pytest.raises(DataError, match=cause):
        layouts.objects(cub, SIZE)["001.Red Hen"]()


def test_the_seed_draws_one_of_several_objects(tmp_path):
    write_photos(tmp_path, [f"{car}/{n}.png" for car in "abc" for n in range(3)])
    drawn = [prepare(tmp_path, "--known-views=1", f"--seed={s}").case.target.name for s in range(6)]
    assert len(set(drawn)) > 1
    assert prepare(tmp_path, "--known-views=1", "--model=vgg11").case.target.name == drawn[0]


def test_each_scene_gives_known_views_and_a_copy_counts_once(tmp_path):
    write_photos(tmp_path, [f"{scene}/{n}.png" for scene in ("desk", "lawn") for n in range(3)])
    shutil.copy(tmp_path / "desk/1.png", tmp_path / "lawn/9.png")
    mug = prepare(tmp_path, "--subfolders=scenes", "--known-views=1")
    assert mug.settings.known_files == ("desk/1.png", "lawn/1.png")
    assert mug.case.target.copies == {"lawn/9.png": "desk/1.png"}
    desk_only = targets.named(mug.case.target, [str(tmp_path / "desk/2.png")])
    assert mug.case.target.distance_to(desk_only).tolist() == [2, 1, 0, *[np.inf] * 3]
    with pytest.raises(DataError, match="/desk has 3 distinct views"):
        targets.arc(mug.case.target, 3)


def test_the_authors_archive_fixes_the_class_and_the_known_views(tmp_path):
    names = [f"{part}/{k}/{n}.png" for part in ("target", "valid") for k in (0, 1) for n in (0, 1)]
    root = write_photos(tmp_path / "wrap/gims08", names)
    shutil.copy(root / "target/1/0.png", root / "valid/1/00.png")
    (root / "config.json").write_text(json.dumps({"target_class": 1, "num": 2}), "utf-8-sig")
    archive = shutil.make_archive(tmp_path / "cars", "zip", tmp_path / "wrap")
    car = prepare(archive, "--object=1")
    assert car.settings.known_files == ("target/1/0.png", "target/1/1.png")
    assert (car.case.target.name, car.case.target_class, len(car.case.known)) == ("gims08 1", 1, 4)
    assert car.case.target.digest == prepare(root, "--object=1").case.target.digest
    with pytest.raises(ValueError, match="is of class box, not ring"):
        prepare(root, "--target-class=ring")


def test_an_archive_writes_nothing_outside_and_is_bounded(tmp_path, monkeypatch):
    def refusal(path):
        with pytest.raises(DataError) as error, archives.opened(path):
            pass
        return str(error.value)

    with zipfile.ZipFile(tmp_path / "a.zip", "w") as zipped:
        zipped.writestr(str(tmp_path / "escaped"), "x")
    assert "lies outside it" in refusal(tmp_path / "a.zip")
    with tarfile.open(tmp_path / "b.tgz", "w:gz") as tar:
        link, file = tarfile.TarInfo("door"), tarfile.TarInfo("door/escaped")
        link.type, link.linkname, file.size = tarfile.SYMTYPE, str(tmp_path), 9
        tar.addfile(link)
        tar.addfile(file, io.BytesIO(bytes(9)))
    assert "cannot unpack" in refusal(tmp_path / "b.tgz")
    assert not (tmp_path / "escaped").exists()
    monkeypatch.setattr(archives, "MAX_BYTES", 5)
    assert "unpacks to over" in refusal(tmp_path / "b.tgz")
    (tmp_path / "a.zip").write_bytes((tmp_path / "a.zip").read_bytes()[:40])
    assert "cannot unpack" in refusal(tmp_path / "a.zip")
