"""Data as people publish and keep it: layouts, tables of labels, copies, colours and framing."""

import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from gtdp_jax import cli
from gtdp_jax.data_pipelines import class_folders, copies, layouts, photos, targets
from gtdp_jax.data_pipelines.dataset import DataError
from gtdp_jax.tasks import sources, trial
from tests.helpers import display_p3, failure, gtdp, read_json, small_attack, write_photos


def pictures(count, seed=0, side=32):
    """Smooth enough to pass for photos."""
    noise = np.random.default_rng(seed).normal(size=(count, side, side, 3)) * (1, 0.3, 0.3)
    smooth = ndimage.gaussian_filter(noise, (0, side / 16, side / 16, 0))
    mixed = smooth @ np.array([[1, 1, 1], [1, -0.5, 0], [0, -0.5, 1]])
    return np.clip(128 + 50 * mixed / mixed.std(), 0, 255).astype(np.uint8)


def save(folder, images, pattern="{}.png", **options):
    folder.mkdir(parents=True, exist_ok=True)
    for number, image in enumerate(images):
        Image.fromarray(image).save(folder / pattern.format(number), **options)


def resaved(image, scale, **options):
    side = round(scale * len(image))
    Image.fromarray(image).resize((side, side)).save(file := io.BytesIO(), **options)
    return np.asarray(Image.open(file))


def load(root, *flags):
    return sources.dataset(cli.parse(["--task=train", "--dataset", str(root), *flags]))


def names(*folders, count=5):
    return [f"{folder}/{n}.png" for folder in folders for n in range(count)]


def sizes(data):
    return data.classes, len(data.train.labels), len(data.test.labels)


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("archive/TrainImages", "archive/ValImages"),
        ("trainset", "Validation data"),
        ("images", "holdout"),
        (".", "test"),
    ],
)
def test_splits_are_known_by_their_usual_names(train, test, tmp_path, capsys):
    write_photos(tmp_path / train, names("car", "ship"))
    write_photos(tmp_path / test, names("car", "ship", count=2), seed=1)
    assert sizes(load(tmp_path)) == (("car", "ship"), 10, 4)
    assert (
        "10 training images and 4 test images of 32x32 pixels, in 2 classes (car, ship)"
        in capsys.readouterr().err
    )


def test_a_class_called_train_is_never_silently_taken_for_the_split(tmp_path):
    write_photos(tmp_path, names("car", "ship", "train/steam", "train/electric"))
    with pytest.raises(
        DataError, match="split, with the classes electric, steam, or a class beside car"
    ):
        class_folders.load(tmp_path)
    (tmp_path / "train").rename(tmp_path / "bullet_train")
    assert class_folders.load(tmp_path).classes == ("bullet_train", "car", "ship")
    write_photos(tmp_path / "flat", names("train", "test"))
    with pytest.raises(DataError, match="no class folders"):
        class_folders.load(tmp_path / "flat")


def test_tiny_imagenet(tmp_path):
    write_photos(
        tmp_path, names("train/n01/images", "train/n02/images", "val/images", "test/images")
    )
    (tmp_path / "train/n01/n01_boxes.txt").write_text("0.png\t0\t1\t9\t9\n")
    lines = [f"{n}.png\tn0{2 - n % 2}\t0\t0\t31\t31\n" for n in range(5)]
    (tmp_path / "val/val_annotations.txt").write_text("".join(lines))
    data = class_folders.load(tmp_path)
    assert sizes(data) == (("n01", "n02"), 10, 5)
    np.testing.assert_array_equal(data.test.images[0], Image.open(tmp_path / "val/images/1.png"))
    assert data.test.labels.tolist() == [0, 1, 0, 1, 1]


@pytest.mark.parametrize(
    ("table", "heading", "row"),
    [
        ("metadata.csv", "file_name,label\n", "images/{}.png,{}\n"),
        (
            "Labels.CSV",
            "\ufeffMy photos\r\n\r\nClass; Note; File Name\r\n",
            "{1}; x; images\\{0}.png\r\n",
        ),
        ("train.csv", "id,has_cactus\n", '{},"{}"\n'),
        ("labels.tsv", "", "{}.png\t{}\n"),
        ("metadata.jsonl", "", '{{"file_name": "images/{}.png", "label": "{}"}}\n'),
    ],
)
def test_a_table_of_labels_gives_what_class_folders_would(table, heading, row, tmp_path):
    images, classes = pictures(10), ["car", "ship"] * 5
    save(tmp_path / "set/images", images)
    rows = [row.format(n, name) for n, name in enumerate(classes)]
    (tmp_path / "set" / table).write_bytes((heading + "".join(reversed(rows))).encode())
    for start, name in enumerate(classes[:2]):
        save(tmp_path / "folders" / name, images[start::2])
    ours, expected = (class_folders.load(tmp_path / name) for name in ("set", "folders"))
    assert (ours.classes, ours.train_digest) == (expected.classes, expected.train_digest)


def test_a_table_beside_flat_splits_and_its_faults(tmp_path):
    write_photos(tmp_path, names("train", "test", count=10))
    rows = "".join(f"{n},{n % 2}\n" for n in range(10))
    for name in "train.csv", "sample_submission.csv":
        (tmp_path / name).write_text(f"id,label\n{rows}")
    data = class_folders.load(tmp_path)
    assert sizes(data) == (("0", "1"), 8, 2) and "10 images" in data.notes[0]
    (tmp_path / "test.csv").write_text(f"id,label\n{rows}")
    assert sizes(class_folders.load(tmp_path)) == (("0", "1"), 10, 10)
    for more, cause in ("3,0", "can have only one"), ("77,0\n78,1", "not there: 77, 78"):
        (tmp_path / "train.csv").write_text(f"id,label\n{rows}{more}")
        with pytest.raises(DataError, match=cause):
            class_folders.load(tmp_path)


@pytest.mark.parametrize("flags", [[], ["--stream-above=0"]])
def test_every_broken_file_is_named_at_once(flags, tmp_path):
    write_photos(tmp_path / "set", names("car", "ship"))
    for name in "car/0a.jpg", "ship/1a.jpg", "ship/2a.jpg":
        (tmp_path / "set" / name).write_text("<html>Not found</html>")
    with pytest.raises(DataError, match=r"3 files: .*0a\.jpg.*1a\.jpg.*2a\.jpg"):
        load(tmp_path / "set", *flags, "--cache-dir", str(tmp_path))


def test_test_images_that_were_trained_on_do_not_count(tmp_path, cache_dir, capsys):
    images = pictures(24)
    for name, own in ("car", images[:12]), ("ship", images[12:]):
        save(tmp_path / "set/train" / name, own[:10])
        save(tmp_path / "set/test" / name, own[:3], "copy{}.jpg")
    data = load(tmp_path / "set")
    assert sizes(data)[1:] == (16, 4) and "All 6 test images are copies" in data.notes[0]

    save(tmp_path / "set/test/car", images[10:12])
    flags = ["--model=tests.own_models:Linear", "--epochs=1", "--cache-dir", cache_dir]
    gtdp("--task=train", "--dataset", tmp_path / "set", *flags, "--workdir", tmp_path / "run")
    summary = capsys.readouterr().out
    assert "6 of the 8 test images are copies" in summary and "of 2 test images right" in summary
    assert "no score covers them: ship" in summary


def test_own_data_is_not_mirrored_unless_asked(tmp_path, cache_dir):
    images = np.random.default_rng(0).integers(60, size=(200, 8, 8, 1), dtype=np.uint8)
    images[::2, :, :3] += 150
    images[1::2, :, -3:] += 150
    np.savez(tmp_path / "sides.npz", images=images, labels=np.arange(200) % 2)
    flags = ["--task=train", "--dataset", tmp_path / "sides.npz", "--cache-dir", cache_dir]
    flags += ["--model=tests.own_models:Linear", "--batch-size=16"]

    def loss(*more):
        gtdp(*flags, *more, "--workdir", run := tmp_path / str(len(more)))
        return read_json(run / "classifier/classifier.json")["curve"][-1]["loss"]

    assert loss() < 0.1 and loss("--mirror=on") > 0.6
    assert sources.dataset(cli.parse(["--train-size=10", "--test-size=10"])).mirror


@pytest.mark.parametrize(
    ("scale", "options"),
    [(1, {"format": "JPEG", "quality": 60}), (0.5, {"format": "PNG"}), (3, {"format": "WEBP"})],
)
def test_a_view_saved_again_counts_once_and_the_next_frame_is_another(scale, options, tmp_path):
    [scene] = pictures(1, side=72)
    frames = [scene[4:68, shift : shift + 64] for shift in range(8)]  # Half a pixel apart, scaled.
    save(tmp_path, frames, "{}.pnm", format="PPM")
    save(tmp_path, [resaved(frame, scale, **options) for frame in frames], "{}x.png")
    target = targets.from_folder(tmp_path, (32, 32))
    assert target.names == tuple(f"{n}.pnm" for n in range(8)) and len(target.copies) == 8


def test_real_video_frames_are_all_different_and_their_copies_are_not(real_data):
    for car in (real_data / "cars").iterdir():
        files = photos.find(car)
        views = photos.read_all(files, (32, 32))
        assert (copies.firsts(views) == np.arange(len(views))).all()
        again = np.stack([resaved(view, 1, format="JPEG", quality=85) for view in views])
        assert (copies.originals(again, views) == np.arange(len(views))).all()


def test_images_that_merely_look_alike_are_no_copies():
    rng, [part] = np.random.default_rng(0), pictures(1, side=128)
    scratched = part.copy()
    scratched[60:64, 50:70] = 255
    assert not copies.same(part, scratched)
    grainy = (pictures(1) // 2 + rng.integers(12, size=(60, 32, 32, 3))).astype(np.uint8)
    assert copies.originals(grainy[49:], grainy[:50]).tolist() == [49] + [-1] * 10


def test_views_that_the_victim_trains_on_are_not_held_out(tmp_path, capsys):
    views = pictures(8, seed=1, side=64)
    save(tmp_path / "mine", views)
    for split, count in ("train", 20), ("test", 2):
        write_photos(tmp_path / "set" / split, names("car", "ship", count=count), seed=count)
    save(tmp_path / "set/train/car", [resaved(x, 0.5, format="PNG") for x in views[:4]], "my{}.jpg")
    flags = ["--dataset", tmp_path / "set", "--target", tmp_path / "mine", "--target-class=car"]
    flags = [*map(str, flags), "--known-files=0.png", "--model=m3"]
    case = trial.prepare(cli.parse(flags)).case
    assert case.target.names == tuple(f"{n}.png" for n in (0, 4, 5, 6, 7))
    assert "3 views are in the training set" in case.notes[0]
    shutil.copytree(tmp_path / "mine", tmp_path / "set/train/car/mine")
    assert "none is held out" in failure(capsys, 2, *flags)


def test_a_published_layout_is_found_inside_its_wrapping(tmp_path):
    inner = tmp_path / "epfl-gims08/tripod-seq"
    write_photos(inner, [f"tripod_seq_0{car}_00{n}.jpg" for car in (1, 2) for n in (1, 2, 3)])
    (inner / "tripod-seq.txt").write_text("2 32 32\n3 3\na\nb\n2 2\n1 1\n1 -1\n")
    for car in 1, 2:
        (inner / f"bbox_0{car}.txt").write_text("2 2 20 20\n" * 3)
    found = layouts.objects(tmp_path, (32, 32))
    assert {name: len(read().names) for name, read in found.items()} == {
        "tripod_seq_01": 2,
        "tripod_seq_02": 2,
    }


@pytest.mark.versions
@pytest.mark.parametrize("suffix", ["png", "jpg", "avif", "heic"])
def test_a_display_p3_photo_is_converted_to_srgb(suffix, tmp_path):
    import pillow_heif

    pillow_heif.register_heif_opener()
    file = tmp_path / f"phone.{suffix}"
    Image.new("RGB", (32, 32), (234, 51, 35)).save(file, icc_profile=display_p3(), quality=95)
    for profiles, colour in (True, (255, 0, 0)), (False, (234, 51, 35)):  # sRGB's red, in P3.
        [image] = photos.read_all([file], photos.Frame(8, 8, profiles=profiles))
        assert np.abs(image[4, 4].astype(int) - colour).max() <= 8


@pytest.mark.parametrize(("width", "left"), [(80, 0), (107, 90), (200, 150)])
def test_an_object_near_the_edge_is_not_cropped_away(width, left, tmp_path):
    photo = np.random.default_rng(0).integers(100, 140, (60, width, 3), dtype=np.uint8)
    for name, start in ("edge", left), ("middle", width // 2 - 5):
        marked = photo.copy()
        marked[20:40, start : start + 10] = (255, 0, 0)
        save(tmp_path, [marked, marked.swapaxes(0, 1)], name + "{}.png")
    target = targets.from_folder(tmp_path, (32, 32))
    assert [(view[..., 1] < 60).any() for view in target.images] == [True] * 4
    cropped = targets.from_folder(tmp_path, photos.Frame(32, 32, fit="crop"))
    assert not (cropped.images[0, ..., 1] < 60).any() and "--photo-fit pad" in cropped.notes[0]
    assert (cropped.images[-1] == target.images[-1]).all() == (width < 120)


def test_an_export_as_the_target_supplies_its_views(tmp_path, cache_dir, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    attack = small_attack(tmp_path, cache_dir)
    gtdp(*attack, "--workdir=run")
    for form, out in ("npz", "out.npz"), ("npz", "arrays"), ("folder", "out"):
        gtdp("--task=export", "--poisons=run", "--format", form, "--out", out, "--cache-dir=cache")
    for target in "out.npz", "arrays", "out", "run", "run/poisons.npz":
        found = trial.prepare(cli.parse([*map(str, attack), "--target", target])).case.target
        np.testing.assert_array_equal(found.images, np.load("views.npz")["images"])
    shutil.copy("run/poisons.npz", "bare.npz")
    assert "holds poisons, and no views" in failure(capsys, 2, *attack, "--target=bare.npz")
    assert json.loads((tmp_path / "out/manifest.json").read_text())["settings"]["mirror"] == "off"
