import hashlib
import io
import tarfile

import numpy as np
import pytest
from PIL import Image

from gtdp_jax.data_pipelines import cifar10, photos, shapes, targets
from gtdp_jax.data_pipelines.dataset import DataError
from tests.helpers import serve, write_photos

PIXELS = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)


def read(path):
    return photos.read_all([path], (32, 32))[0]


@pytest.fixture
def archive(tmp_path, monkeypatch):
    """CIFAR-10 in miniature, with its checksums installed, served on loopback."""
    served = tmp_path / "served"
    served.mkdir()
    path, sums = served / "cifar-10-binary.tar.gz", {}
    with tarfile.open(path, "w:gz") as tar:
        for label, name in enumerate(cifar10.BATCH_SHA1):
            record = bytes([label]) + PIXELS.transpose(2, 0, 1).tobytes()
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}")
            member.size, sums[name] = len(record), hashlib.sha1(record).hexdigest()
            tar.addfile(member, io.BytesIO(record))
    with serve(served, monkeypatch) as url:
        monkeypatch.setattr(cifar10, "URL", url + path.name)
        monkeypatch.setattr(
            cifar10, "ARCHIVE_HASH", f"md5:{hashlib.md5(path.read_bytes()).hexdigest()}"
        )
        monkeypatch.setattr(cifar10, "BATCH_SHA1", sums)
        yield path


def test_cifar10_downloads_and_loads_in_order(archive, tmp_path):
    cifar10.download(tmp_path / "data")
    dataset = cifar10.load(tmp_path / "data", train_size=4)
    assert dataset.train.labels.tolist() == [0, 1, 2, 3] and dataset.test.labels.tolist() == [5]
    np.testing.assert_array_equal(dataset.train.images[0], PIXELS)


def test_a_bad_download_leaves_nothing_that_looks_complete(archive, tmp_path):
    archive.write_bytes(archive.read_bytes()[:-9])
    with pytest.raises(DataError, match="checksum is wrong"):
        cifar10.download(tmp_path / "data")
    archive.unlink()
    with pytest.raises(DataError, match=r"put http.*tar\.gz in .*data"):
        cifar10.download(tmp_path / "data")
    assert not list((tmp_path / "data").glob("cifar*"))


def test_damaged_cifar10_files_are_named(archive, tmp_path):
    folder = tmp_path / "cifar-10-batches-bin"
    folder.mkdir()
    (folder / "data_batch_1.bin").write_bytes(b"short")
    with pytest.raises(DataError, match=r"data_batch_1\.bin in .* published checksum"):
        cifar10.load(tmp_path)
    with pytest.raises(DataError, match="from 1 to 5, not 6"):
        cifar10.load(archive, train_size=6)
    archive.write_bytes(archive.read_bytes()[:500])
    with pytest.raises(DataError, match=r"cifar-10-binary\.tar\.gz"):
        cifar10.load(archive)


def test_real_cifar10_has_the_papers_statistics(cifar10_dir):
    dataset = cifar10.load(cifar10_dir)
    means = dataset.train.images.mean((1, 2)) / 255
    np.testing.assert_allclose(
        [means.mean(0), means.std(0)], [dataset.mean, dataset.std], atol=1e-4
    )
    assert np.bincount(dataset.test.labels).tolist() == [1000] * 10


def test_a_smaller_rendered_set_is_the_front_of_a_larger_one():
    small, large = shapes.load(30, 30), shapes.load(510, 10)
    np.testing.assert_array_equal(small.train.images, large.train.images[:30])
    assert np.bincount(large.train.labels).tolist() == [51] * 10
    assert len({x.tobytes() for x in [*large.train.images, *small.test.images]}) == 540


def test_the_rendered_objects_known_views_cover_every_background_and_light():
    target = shapes.target(7, 0)
    known = targets.evenly_spaced(target, 10)
    seen = {name: len(set(np.array(values)[known])) for name, values in target.conditions.items()}
    assert seen == {"viewpoint": 10, "background": 3, "lighting": 3}
    assert target.distance_to(target.angles == 0)[[0, 9, -1]].tolist() == [0, 20, 20]
    assert target.digest != shapes.target(7, 1).digest


def test_photos_come_in_natural_order_without_clutter_or_copies(tmp_path):
    write_photos(tmp_path, ["view10.png", "View2.PNG", "view 1 é.webp", "inner/x.png"])
    for name in ".DS_Store", "._view10.png", "Thumbs.db", "README.md":
        (tmp_path / name).write_text("not a photo")
    (tmp_path / "view11.png").write_bytes((tmp_path / "View2.PNG").read_bytes())
    target = targets.from_folder(tmp_path, (32, 32))
    assert set(target.names) == {"view 1 é.webp", "View2.PNG", "view10.png"}
    assert target.names.index("View2.PNG") < target.names.index("view10.png")
    assert target.copies == {"view11.png": "View2.PNG"}
    assert np.array(target.names)[targets.named(target, ["view11.png"])] == ["View2.PNG"]


def test_saved_forms_give_the_pixels_of_a_clean_copy(tmp_path):
    image, exif, grey = Image.fromarray(PIXELS), Image.Exif(), PIXELS[..., :1]
    exif[0x0112] = 6
    image.rotate(90).save(tmp_path / "turned.png", exif=exif)
    image.convert("CMYK").save(tmp_path / "cmyk.tif")
    image.convert("RGBA").save(tmp_path / "opaque.png")
    for name in "turned.png", "cmyk.tif", "opaque.png":
        np.testing.assert_array_equal(read(tmp_path / name), PIXELS)
    Image.fromarray(grey[..., 0] * np.uint16(257)).save(tmp_path / "deep.png")
    np.testing.assert_array_equal(read(tmp_path / "deep.png"), grey.repeat(3, -1))
    Image.new("RGBA", (50, 40)).save(tmp_path / "clear.png")
    assert (read(tmp_path / "clear.png") == 255).all()


def test_unusable_photos_are_named(tmp_path, monkeypatch):
    path = write_photos(tmp_path, ["a.png"]) / "a.png"
    with (
        monkeypatch.context() as patch,
        pytest.raises(DataError, match=r"a\.png \(it has over 100 pixels"),
    ):
        patch.setattr(photos, "MAX_PIXELS", 100)
        read(path)
    path.write_bytes(path.read_bytes()[:900])
    with pytest.raises(DataError, match=r"a\.png \(.*truncated"):
        read(path)


def test_real_files_of_every_format_decode(real_data):
    files = photos.find(real_data / "image_formats", recursive=True)
    images = dict(
        zip((f.name for f in files), photos.read_all(files, (32, 32)).astype(int), strict=True)
    )
    for number in range(9):
        assert np.abs(images[f"Landscape_{number}.jpg"] - images["Landscape_1.jpg"]).mean() < 4
    assert np.abs(images["hopper_16bit.pgm"] - images["hopper_gray.jpg"]).mean() < 4
    assert images["iphone_13_pro_max.HEIC"].std() > 10


def test_known_view_layouts():
    target = targets.Target("object", np.zeros((12, 1, 1, 3)), tuple("abcdefghijkl"))
    assert np.flatnonzero(targets.evenly_spaced(target, 3)).tolist() == [2, 6, 10]
    assert target.distance_to(targets.arc(target, 4)).tolist() == [
        4,
        3,
        2,
        1,
        0,
        0,
        0,
        0,
        1,
        2,
        3,
        4,
    ]
    assert np.flatnonzero(targets.named(target, ["k", "b"])).tolist() == [1, 10]
    assert all(targets.evenly_spaced(target, count).sum() == count for count in range(1, 12))
