"""Users' own models, weights and data, through the command line."""

import csv
import io
import json
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

from gtdp_jax import cli, training
from gtdp_jax.data_pipelines import imagenet, photos, shapes
from gtdp_jax.tasks import saved, trial, weights
from tests.helpers import TINY, TINY_GTDP, failure, gtdp, read_json, relative_error, write_photos

OWN = "tests.own_models:Noisy"
QUICK = ["--steps=2", "--retrains=0", "--victim-runs=1"]


@pytest.fixture
def flags(tmp_path, cache_dir):
    return ["--workdir", tmp_path / "run", "--cache-dir", cache_dir]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, cache_dir):
    folder = tmp_path_factory.mktemp("trained")
    gtdp("--task=train", *TINY, "--workdir", folder, "--cache-dir", cache_dir)
    return folder


@pytest.mark.versions
def test_a_linen_surrogate_and_an_nnx_victim_in_two_scenes(flags, tmp_path, capsys):
    nnx = "examples.nnx_model:Net"
    mug = write_photos(tmp_path / "mug", [f"scene {s}/{n}.png" for s in "ab" for n in range(3)])
    models = ["--model", OWN, "--victims", nnx, "--epochs=15", "--learning-rate=0.05"]
    gtdp(*TINY, *QUICK, *models, "--target", mug, "--known-views=1", *flags)
    assert "Scene scene b:" in capsys.readouterr().out
    [row] = read_json(tmp_path / "run/results.json")["rows"]
    assert row["victim"] == nnx and [g["views"] for g in row["by_condition"]["scene"]] == [2, 2]
    _, variables, curve, _ = saved.load(victim := tmp_path / "run/victims/examples.nnx_model-Net-0")
    assert curve[-1]["loss"] < 0.8 * curve[0]["loss"]
    assert all(leaf.std() > 0 for leaf in jax.tree.leaves(variables["batch_stats"]))

    predict = ["--task=predict", "--checkpoint", victim, "--images", mug]
    gtdp(*predict, *flags[2:])
    assert len(capsys.readouterr().out.splitlines()) == 7
    elsewhere = ["--cache-dir", tmp_path / "another user's"]
    assert f"add --model {nnx}" in failure(capsys, 2, *predict, *elsewhere)
    gtdp(*predict, *elsewhere, "--model", nnx)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--model nowhere:net", "No module named 'nowhere'"),
        ("--model tests.own_models:absent", "no attribute 'absent'"),
        ("--model tests.own_models:three_classes", "logits of shape (1, 10)"),
        ("--victims tests.own_models:not_a_module", "return a Linen module"),
        ("--victims vgg11 --image-size 28", "too small"),
        ("--weights {trained} --model vgg11", "holds weights of small, not of vgg11"),
        ("--victim-weights {trained}/report.html", "as safetensors"),
        ("--weights missing.safetensors", "does not exist"),
        ("--surrogate-epochs 0", "needs --weights"),
        ("--weights {trained} --surrogate-epochs 0 --retrains 0 --image-size 16", "last layer"),
        ("--dataset cifar100 --target test:1", "tfds:NAME"),
        ("--target test:40", "from 0 to 39"),
    ],
)
def test_what_does_not_fit_is_refused_before_training(
    arguments, cause, trained, flags, tmp_path, capsys
):
    assert cause in failure(
        capsys, 2, *TINY_GTDP, *flags, *arguments.format(trained=trained).split()
    )
    assert not (tmp_path / "run").exists()


def test_weights_start_the_surrogate_and_the_victims(trained, flags, tmp_path, capsys):
    start = ["--weights", trained, "--surrogate-epochs=0", "--victim-weights", trained]
    gtdp(*TINY, *QUICK, *start, "--target=test:7", "--learning-rate=1e-4", *flags)
    assert "nothing was held out" in capsys.readouterr().out
    before, after = (
        saved.load(path).variables["params"] for path in (trained, tmp_path / "run/victims/small-0")
    )
    assert 0 < relative_error(after, before) < 0.01
    results, logits = read_json(tmp_path / "run/results.json"), np.load(tmp_path / "run/logits.npz")
    assert results["target_class"] == shapes.CLASSES[7]
    assert results["rows"][0]["success_rate"]["mean"] == (logits["small"].argmax() == 2)
    without = [*TINY, *QUICK, *start[:3], "--target=test:7", "--learning-rate=1e-4", *flags]
    assert "the training of small changed" in failure(capsys, 2, *without)


def test_other_classes_get_a_new_last_layer_and_a_lower_rate(trained, tmp_path):
    write_photos(tmp_path, [f"{name}/{n}.png" for name in "ab" for n in range(5)])
    arguments = ["--dataset", tmp_path, "--target=test:0", "--budget=0.2", "--weights", trained]
    plan = trial.prepare(cli.parse(list(map(str, arguments)))).surrogate
    assert set(plan.start["params"]) == {"body"} and plan.blueprint.mean == (0.48,) * 3
    assert plan.trainer.recipe.learning_rate == pytest.approx(0.01)


def test_five_channels_three_classes_and_oblong_images(flags, tmp_path, capsys):
    images = np.random.default_rng(0).integers(256, size=(36, 16, 24, 5), dtype=np.uint8)
    np.savez(
        tmp_path / "set.npz", images=images[6:], labels=np.arange(30) % 3, classes=[*"xy", "=z"]
    )
    np.savez(tmp_path / "views.npz", images=images[:6])
    target = ["--target", tmp_path / "views.npz", "--target-class=x", "--known-views=2"]
    gtdp("--dataset", tmp_path / "set.npz", *target, "--epochs=1", *QUICK, *flags)
    assert np.load(tmp_path / "run/poisons.npz")["images"].shape == (2, 16, 24, 5)
    assert read_json(tmp_path / "run/config.json")["settings"]["dataset"] == "npz"
    capsys.readouterr()
    victim = ["--task=predict", "--checkpoint", tmp_path / "run/victims/small-0", *flags[2:]]
    gtdp(*victim, "--images", tmp_path / "views.npz")
    verdicts = [row["class"] for row in csv.DictReader(io.StringIO(capsys.readouterr().out))]
    assert len(verdicts) == 6 and set(verdicts) <= {"x", "y", "'=z"}
    Image.new("RGB", (9, 9)).save(tmp_path / "a.png")
    assert "takes 5" in failure(capsys, 2, *victim, "--images", tmp_path / "a.png")


def test_a_torchvision_file_gives_torchvisions_logits(tmp_path):
    torchvision = pytest.importorskip("torchvision")
    import torch
    from safetensors.torch import save_file

    theirs, x = torchvision.models.resnet18(num_classes=7), torch.rand(4, 3, 40, 40)
    normalise = torchvision.transforms.Normalize(imagenet.MEAN, imagenet.STD)
    theirs(x)  # Moves the running statistics.
    save_file(torch.nn.DataParallel(theirs).state_dict(), tmp_path / "18.safetensors")
    blueprint, variables, *_ = weights.load(tmp_path / "18.safetensors", cli.parse([]))
    ours = jax.jit(blueprint.build().apply)(variables, x.permute(0, 2, 3, 1).numpy())
    assert relative_error(ours, theirs.eval()(normalise(x)).detach().numpy()) < 1e-4

    save_file(torchvision.models.resnet34().state_dict(), tmp_path / "34.safetensors")
    with pytest.raises(ValueError, match=r"not a torchvision or timm ResNet-18: it has layer1\.2"):
        weights.load(tmp_path / "34.safetensors", cli.parse([]))


@pytest.mark.slow
def test_timms_resnet18_gives_timms_logits_and_is_crafted_against(real_data, flags, tmp_path):
    timm = pytest.importorskip("timm")
    import torch

    name, files = "timm/resnet18.a1_in1k", photos.find(real_data / "imagenet_photos")
    images = photos.read_all(files, (224, 224))
    blueprint, variables, *_ = weights.load(Path(name), cli.parse([]))
    ours = training.predict(blueprint.build(), variables, images)
    model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    x = (images / 255 - model.pretrained_cfg["mean"]) / model.pretrained_cfg["std"]
    theirs = model(torch.tensor(x).float().permute(0, 3, 1, 2)).detach().numpy()
    assert np.abs(ours - theirs).max() < 1e-3 and ours[0].argmax() == 0  # A tench.

    for number, file in enumerate(files[:23]):
        folder = tmp_path / ("photos/a", "photos/b", "object")[number // 10]
        folder.mkdir(parents=True, exist_ok=True)
        (folder / file.name).symlink_to(file)
    data = ["--dataset", tmp_path / "photos", "--target", tmp_path / "object", "--target-class=a"]
    models = ["--model=resnet18", "--weights", name, "--victim-weights", name, "--epochs=1"]
    gtdp(*data, *models, *QUICK, "--steps=6", "--budget=0.2", "--known-views=2", *flags)
    assert np.load(tmp_path / "run/poisons.npz")["images"].shape == (4, 224, 224, 3)
    lines = (tmp_path / "run/metrics.jsonl").read_text().splitlines()
    losses = [point["loss"] for point in map(json.loads, lines) if point["curve"] == "crafting"]
    assert losses[-1] < losses[0]
