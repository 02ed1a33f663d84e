"""Sets that stay in their files, and ImageNet."""

import jax
import numpy as np
import pytest
from PIL import Image

from gtdp_jax import cli, defenses, loop, training
from gtdp_jax.data_pipelines import class_folders, imagenet, photos
from gtdp_jax.data_pipelines.dataset import DataError
from gtdp_jax.poisoning.bases import substitute
from gtdp_jax.tasks import saved, sources
from tests import parallel_cases
from tests.helpers import failure, gtdp, read_json, relative_error, write_photos

CLASSES = ("n01440764", "n03793489", "n04285008")


@pytest.fixture
def root(tmp_path):
    for seed, (split, count) in enumerate([("train", 7), ("val", 2)]):
        names = [f"{name}/{number}.JPEG" for name in CLASSES for number in range(count)]
        write_photos(tmp_path / "data" / split, names, seed)
    return tmp_path / "data"


def test_a_stream_gives_the_pixels_of_the_set_in_memory(root):
    whole, streamed = (class_folders.load(root, resident_bytes=limit) for limit in (1e9, 0))
    assert streamed.streamed and not whole.streamed
    for (array, labels), (stream, same) in (
        (whole.train, streamed.train),
        (whole.test, streamed.test),
    ):
        np.testing.assert_array_equal(same, labels)
        for index in 3, slice(1, None, 2), np.array([[4, 0], [4, 2]]), labels == 1:
            np.testing.assert_array_equal(stream[index], array[index])

    indices, poisons = np.array([5, 2]), whole.test.images[:2]
    defended = (
        defenses.jpeg().images(substitute(data.train.images, indices, poisons))
        for data in (streamed, whole)
    )
    np.testing.assert_array_equal(*defended)


def test_a_streams_digest_follows_its_files_and_not_their_place(root):
    def digest(folder):
        return class_folders.load(folder, resident_bytes=0).train_digest

    before, moved = digest(root), root.rename(root.with_name("moved"))
    assert digest(moved) == before
    write_photos(moved / "train", [f"{CLASSES[0]}/3.JPEG"], seed=9)
    assert digest(moved) != before


def test_streamed_training_equals_resident_also_when_resumed_within_an_epoch(root, monkeypatch):
    stream, labels = class_folders.load(root, image_size=8, resident_bytes=0).train
    recipe, keys = training.Recipe(0.02, 8, epochs=2), [jax.random.key(0)]
    trainer = training.Trainer(parallel_cases.MODEL, recipe, stream.shape, parallel_cases.AUGMENT)
    resident = parallel_cases.last(trainer.run(keys, np.asarray(stream), labels))
    run = trainer.run(keys, stream, labels)
    middle = next(list(states) for done, states in run if done == 2)
    resumed = parallel_cases.last(trainer.run(keys, stream, labels, middle))
    monkeypatch.setattr(loop, "RESIDENT_BYTES", 0)
    from_memory = parallel_cases.last(trainer.run(keys, np.asarray(stream), labels))
    assert relative_error([resumed, from_memory], [resident, resident]) < 1e-6


def test_a_file_that_breaks_later_is_named(root):
    stream, labels = class_folders.load(root, image_size=8, resident_bytes=0).train
    (root / "train" / CLASSES[1] / "4.JPEG").write_bytes(b"")
    trainer = training.Trainer(parallel_cases.MODEL, training.Recipe(0.02, 8, 2), stream.shape)
    with pytest.raises(DataError, match=r"4\.JPEG"):
        trainer.fit(jax.random.key(0), stream, labels)


def test_imagenets_crop_is_the_middle_224_of_256_and_is_not_taken_twice(tmp_path):
    rows, columns = np.indices((512, 768))
    ramp = np.dstack([rows / 2, columns / 3, 0 * rows]).astype(np.uint8)
    Image.fromarray(ramp).save(tmp_path / "photo.png")
    frame = photos.Frame(224, 224, 3, imagenet.margin(224))
    [ours] = photos.read_all([tmp_path / "photo.png"], frame)
    scaled = np.asarray(Image.fromarray(ramp).resize((384, 256), Image.Resampling.BILINEAR))
    assert np.abs(ours.astype(int) - scaled[16:240, 80:304]).max() <= 1
    photos.write_all([tmp_path / "seen.png"], ours[None])
    np.testing.assert_array_equal(photos.read_all([tmp_path / "seen.png"], frame)[0], ours)


def test_the_subset_is_the_first_94_classes_and_six_objects(tmp_path):
    for number in range(1000):
        (tmp_path / f"train/n{number:03d}").mkdir(parents=True)
    wanted = [f"n{number:03d}" for number in (*range(94), 508, 620, 673, 817, 872, 968)]
    write_photos(tmp_path / "train", [f"{name}/{n}.png" for name in wanted for n in range(2)])
    flags = ["--preset=imagenet100", "--data-dir", str(tmp_path), "--image-size=28"]
    dataset = sources.dataset(cli.parse(flags))
    assert list(dataset.classes) == wanted
    assert (dataset.mean, dataset.margin) == (imagenet.MEAN, 2)


def test_the_imagenet_preset_streams_crafts_evaluates_and_exports(
    root, tmp_path, cache_dir, capsys
):
    target = write_photos(tmp_path / "car", [f"{number}.jpg" for number in range(4)], seed=5)
    run, cache = tmp_path / "run", ["--cache-dir", cache_dir]
    flags = ["--preset=imagenet100", "--dataset", root, "--target", target, "--known-views=2"]
    flags += ["--image-size=28", "--model=m3", "--epochs=1", "--batch-size=7", "--budget=0.1"]
    gtdp(*flags, "--stream-above=0", "--steps=3", "--victim-runs=1", "--workdir", run, *cache)
    results = read_json(run / "results.json")
    assert (results["target_class"], results["largest_change"]) == ("n04285008", 8)
    assert saved.blueprint(run / "victims/m3-0").margin == 2

    gtdp("--task=export", "--poisons", run, "--contents=all", "--out", tmp_path / "all", *cache)
    assert len(list((tmp_path / "all/train").rglob("*.png"))) == 21
    again = ["--task=evaluate", "--poisons", tmp_path / "all", "--data-dir", root, *cache]
    gtdp(*again, "--defense", "none", "jpeg", "--workdir", tmp_path / "again")
    first, second = (np.load(tmp_path / f / "logits.npz") for f in ("run", "again"))
    np.testing.assert_array_equal(first["m3"], second["m3"])
    assert not np.array_equal(second["m3"], second["m3/jpeg"])

    assert "is streamed" in failure(capsys, 2, *again, "--defense=knn")
    npz = ["--task=export", "--poisons", run, "--contents=all", "--format=npz", *cache]
    assert "is streamed" in failure(capsys, 2, *npz, "--out", tmp_path / "all.npz")


@pytest.mark.slow
def test_a_generator_trains_on_a_stream(root, tmp_path, cache_dir):
    flags = ["--task=upset", "--dataset", root, "--model=m3", "--epochs=1", "--image-size=16"]
    flags += ["--classifier-epochs=1", "--stream-above=0", "--yardsticks=off"]
    gtdp(*flags, "--workdir", tmp_path / "run", "--cache-dir", cache_dir)
    assert read_json(tmp_path / "run/results.json")["rows"][0]["pairs"] == 6 * 2


def test_imagenet_without_its_folder_or_with_unsorted_validation_is_refused(root, capsys):
    flags = ["--task=train", "--preset=imagenet"]
    assert "cannot be downloaded" in failure(capsys, 2, *flags)
    for number, file in enumerate(sorted((root / "val").rglob("*.JPEG"))):
        file.rename(root / f"val/{number}.JPEG")
    for name in CLASSES:
        (root / "val" / name).rmdir()
    assert "Sort its images" in failure(capsys, 2, *flags, "--data-dir", root)
