"""Training sets in the forms that people have them, and the ways in which they go wrong."""

import gzip
import os
import pickle
import shutil
import sys
import tarfile

import numpy as np
import pytest
from PIL import Image

from gtdp_jax.data_pipelines import (
    cifar10,
    class_folders,
    dataset,
    mnist,
    npz,
    photos,
    pickles,
    tfds,
)
from gtdp_jax.data_pipelines.dataset import DataError
from tests.helpers import serve, write_photos

IMAGES = np.random.default_rng(0).integers(256, size=(20, 6, 8, 3), dtype=np.uint8)
LABELS = np.arange(20) % 2


def assert_same(first, second):
    assert (first.train_digest, first.test_digest) == (second.train_digest, second.test_digest)


def test_the_python_edition_gives_the_binary_editions_arrays(cifar10_dir, tmp_path):
    folder = tmp_path / "cifar-10-batches-py"
    folder.mkdir()
    for name in cifar10.BATCH_SHA1:
        table = np.fromfile(cifar10.find(cifar10_dir) / name, np.uint8).reshape(10_000, -1)
        batch = {b"labels": table[:, 0].tolist(), b"data": table[:, 1:].copy()}
        (folder / name.removesuffix(".bin")).write_bytes(pickle.dumps(batch, protocol=3))
    with tarfile.open(tmp_path / "download.tar", "w") as tar:
        tar.add(folder, folder.name)
    for place in tmp_path, folder, tmp_path / "download.tar":
        assert_same(cifar10.load(place), cifar10.load(cifar10_dir))


def test_pickles_of_python_2_and_of_every_protocol_are_read():
    python_2 = (
        b"\x80\x02}U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b"
        b"\x87R(K\x01K\x01K\x02\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff"
        b"\xffJ\xff\xff\xff\xffK\x00tb\x89U\x02\x07\xfetbs."
    )
    assert pickles.loads(python_2, "old")[b"data"].tolist() == [[7, 254]]
    array = np.arange(6, dtype=">i4").reshape(2, 3).T
    for protocol in range(2, 6):
        found, number = pickles.loads(pickle.dumps([array, np.int64(5)], protocol), "new")
        assert found.tolist() == array.tolist() and number == 5


def test_a_pickle_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    (tmp_path / "data_batch_1").write_bytes(pickle.dumps({b"data": Trap()}))
    with pytest.raises(DataError, match=r"data_batch_1 in .* would run \w+\.mkdir"):
        cifar10.load(tmp_path)
    np.savez(tmp_path / "set.npz", images=np.array([Trap()]))
    with pytest.raises(DataError, match="Python objects"):
        npz.load(tmp_path / "set.npz")
    assert not (tmp_path / "sprung").exists()
    with pytest.raises(DataError, match="other than numbers"):
        pickles.loads(pickle.dumps(np.array([None])), "objects")


def test_mnist_downloads_and_loads_in_every_form(real_data, tmp_path, monkeypatch):
    with serve(real_data / "mnist", monkeypatch) as url:
        monkeypatch.setattr(mnist, "URL", url)
        mnist.download(tmp_path / "packed")
    digits = mnist.load(tmp_path / "packed")
    assert digits.train.labels[:5].tolist() == [5, 0, 4, 1, 9] and not digits.mirror
    assert (digits.train.images.shape, len(digits.test.labels)) == ((60_000, 28, 28, 1), 10_000)
    assert abs(digits.train.images.mean() / 255 - mnist.MEAN[0]) < 1e-4

    (raw := tmp_path / "torchvision/MNIST/raw").mkdir(parents=True)
    for file in (tmp_path / "packed").iterdir():
        (raw / file.stem).write_bytes(gzip.decompress(file.read_bytes()))
    assert_same(mnist.load(tmp_path / "torchvision"), digits)

    packed = tmp_path / "packed/t10k-images-idx3-ubyte.gz"
    packed.write_bytes(packed.read_bytes()[:9999])
    with pytest.raises(DataError, match=r"cannot read .*t10k-images"):
        mnist.load(packed.parent)
    (raw / "train-labels-idx1-ubyte").unlink()
    with pytest.raises(DataError, match=r"Put http.*train-labels-idx1-ubyte\.gz there"):
        mnist.load(raw)


@pytest.fixture
def flat(tmp_path):
    for number, (image, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
        folder = tmp_path / "flat" / ("train", "猫 é")[label]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"view{number}.PNG")
    for litter in ".DS_Store", "README.md", "train/Thumbs.db", "train/._view0.PNG":
        (tmp_path / "flat" / litter).write_text("not a photo")
    write_photos(tmp_path / "flat", ["__MACOSX/x.png", ".ipynb_checkpoints/x.png"])
    return tmp_path / "flat"


def test_class_folders_take_turns_and_hold_out_their_last_fifth(flat):
    data = class_folders.load(flat)
    assert data.classes == ("train", "猫 é")
    np.testing.assert_array_equal(np.concatenate([data.train.images, data.test.images]), IMAGES)
    assert (data.train.labels.tolist(), data.test.labels.tolist()) == ([0, 1] * 8, [0, 1] * 2)
    np.testing.assert_allclose(data.std, (IMAGES[:16] / 255).std((0, 1, 2)), atol=1e-3)
    assert class_folders.load(flat, 4, 2, image_size=5).train.images.shape == (4, 5, 5, 3)


def test_split_class_folders_of_mixed_sizes_and_of_grey(tmp_path):
    for name, size in (
        ("Train/b", (40, 30)),
        ("Train/a", (20, 50)),
        ("Train/c", (99, 99)),
        ("val/b", (9, 9)),
    ):
        (tmp_path / name).mkdir(parents=True)
        Image.new("RGB" if "a" in name[-1] else "L", size, "grey").save(tmp_path / name / "x.jpg")
    data = class_folders.load(tmp_path)
    assert data.train.images.shape == (3, 30, 30, 1) and data.test.labels.tolist() == [1]
    shutil.copytree(tmp_path / "val/b", tmp_path / "val/d")
    with pytest.raises(DataError, match="val/d is not a class"):
        class_folders.load(tmp_path)


def test_bad_class_folders_are_refused(flat, monkeypatch):
    with pytest.raises(DataError, match="no class folders"):
        class_folders.load(flat / "train")
    with pytest.raises(DataError, match=r"'猫 é' .* empty among the 1 training"):
        class_folders.load(flat, train_size=1)
    with pytest.raises(DataError, match="GB as 20 images of 99999x99999"):
        class_folders.load(flat, image_size=99_999)
    (flat / "dog").mkdir()
    with pytest.raises(DataError, match="dog is empty"):
        class_folders.load(flat)


def test_worker_processes_give_the_same_pixels_and_errors(flat, monkeypatch):
    files = photos.find(flat, recursive=True)
    expected = photos.read_all(files, (4, 4))
    monkeypatch.setattr(photos, "_FILES_FOR_PROCESSES", 2)
    monkeypatch.setattr(photos, "_FILES_PER_JOB", 3)
    np.testing.assert_array_equal(photos.read_all(files, (4, 4)), expected)
    files[7].write_bytes(b"")
    with pytest.raises(DataError, match=files[7].name):
        photos.read_all(files, (4, 4))


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": IMAGES, "labels": LABELS},
        {"X": IMAGES / np.float32(255), "y": np.eye(2)[LABELS]},
        {"images": IMAGES.astype(float), "labels": np.array(["a", "b"])[LABELS]},
        {
            "x_train": IMAGES[:16],
            "y_train": LABELS[:16],
            "x_test": IMAGES[16:],
            "y_test": LABELS[16:],
        },
        {"train_images": IMAGES.astype(int), "train_labels": LABELS[:, None].astype(np.uint8)},
    ],
)
def test_forms_of_npz_give_the_same_set(arrays, tmp_path, flat):
    np.savez_compressed(tmp_path / "set.npz", **arrays)
    assert_same(npz.load(tmp_path / "set.npz"), class_folders.load(flat))


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"images": IMAGES / 127.5 - 1}, "range is unclear"),
        ({"images": IMAGES * 0.9}, "range is unclear"),
        ({"images": IMAGES * np.nan}, "range is unclear"),
        ({"images": IMAGES.transpose(0, 3, 1, 2)}, "channels first"),
        ({"images": IMAGES.reshape(20, -1)}, r"shape \(20, 144\)"),
        ({"labels": LABELS[:5]}, "as many labels"),
        ({"labels": LABELS - 1}, "label -1"),
        ({"labels": LABELS + 1}, "'0' .* is empty"),
        ({"labels": LABELS * 10**12}, "label 1000000000000"),
        ({"labels": LABELS / 2}, "not whole numbers"),
        ({"labels": LABELS * 2, "classes": ["a", "b"]}, "label 2, but its 2 classes"),
        ({"labels": LABELS * 0}, "two classes"),
    ],
)
def test_bad_arrays_are_refused(arrays, cause, tmp_path):
    np.savez(tmp_path / "set.npz", **{"images": IMAGES, "labels": LABELS} | arrays)
    with pytest.raises(DataError, match=cause) as error:
        npz.load(tmp_path / "set.npz")
    assert "set.npz" in str(error.value)


def test_a_misnamed_huge_or_truncated_npz_is_refused(tmp_path, monkeypatch):
    np.savez(path := tmp_path / "set.npz", IMAGES, LABELS)
    with pytest.raises(DataError, match="holds arr_0, arr_1"):
        npz.load(path)
    monkeypatch.setattr(dataset, "MAX_BYTES", 100)
    with pytest.raises(DataError, match="the limit is"):
        npz.load(path)
    path.write_bytes(path.read_bytes()[:999])
    with pytest.raises(DataError, match=r"cannot read .*set\.npz"):
        npz.load(path)


def test_without_tfds_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    with pytest.raises(DataError, match="`tfds` extra"):
        tfds.load("mnist")


@pytest.mark.slow
def test_tfds_sets_are_prepared_and_read_in_one_order(tmp_path):
    library = pytest.importorskip("tensorflow_datasets")
    pytest.importorskip("tensorflow")

    class GtdpPets(library.core.GeneratorBasedBuilder):
        VERSION = library.core.Version("1.0.0")

        def _info(self):
            features = {
                "photo": library.features.Image(shape=(None, None, 3)),
                "kind": library.features.ClassLabel(names=["cat", "dog"]),
            }
            return library.core.DatasetInfo(
                builder=self, features=library.features.FeaturesDict(features)
            )

        def _split_generators(self, _):
            parts = {"train": range(14), "validation": range(14, 18), "test": range(18, 20)}
            return {name: self._generate_examples(numbers) for name, numbers in parts.items()}

        def _generate_examples(self, numbers):
            for n in numbers:
                yield n, {"photo": IMAGES[n], "kind": LABELS[n] if n < 18 else -1}

    data = tfds.load("gtdp_pets", tmp_path / "ours")
    assert data.classes == ("cat", "dog") and len(data.test.labels) == 4
    expected = {image.tobytes(): label for image, label in zip(IMAGES[:14], LABELS, strict=False)}
    assert {image.tobytes(): label for image, label in zip(*data.train, strict=True)} == expected

    offline = library.download.DownloadConfig(try_download_gcs=False, num_shards=2)
    GtdpPets(data_dir=tmp_path / "theirs").download_and_prepare(download_config=offline)
    assert_same(tfds.load("gtdp_pets", tmp_path / "theirs"), data)
    assert tfds.load("gtdp_pets", tmp_path / "ours", 6, 2, 4).train.images.shape == (6, 4, 4, 3)
    for _ in range(2):  # The second time, from the labels that the first noted.
        streamed = tfds.load("gtdp_pets", tmp_path / "ours", resident_bytes=0, notes=tmp_path / "n")
        assert streamed.streamed
        for ours, theirs in zip(
            (*streamed.train, *streamed.test), (*data.train, *data.test), strict=True
        ):
            np.testing.assert_array_equal(ours, theirs)
    with pytest.raises(DataError, match="array_record"):
        tfds.load("gtdp_pets", tmp_path / "theirs", resident_bytes=0)
    with pytest.raises(DataError, match="cannot load tfds:no_such_set"):
        tfds.load("no_such_set", tmp_path)
