"""Every flag, as a field of a frozen dataclass. Nothing here imports JAX."""

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, Literal

import platformdirs

from gtdp_jax.errors import InputError
from gtdp_jax.tasks.fields import flag, flag_name, option

MODELS = (
    "small", "small_gn", "convnet64", "vgg11", "resnet18", "resnet18_224", "mobilenet_v2",
    "levit384", "swin_v2", "m1", "m2", "m3", "m4", "c1", "c2", "c3", "c4",
)  # fmt: skip
DEFENSES = (
    "none", "jpeg", "bit-depth", "gaussian", "gradient-noise", "epic", "dp-sgd", "spectral", "knn",
    "activation-clustering", "random-removal", "mixup", "cutout",
)  # fmt: skip
BUILT_IN_DATASETS = ("shapes", "cifar10", "mnist")
Precision = Literal["auto", "float32", "bfloat16"]
Switch = Literal["on", "off"]
Task = Literal[
    "gtdp", "train", "predict", "evaluate", "export", "upset", "angri", "perturb", "reproduce",
]  # fmt: skip
Method = Literal["paper", "strong", "witches-brew", "bullseye", "bullseye-views", "random-noise"]
Preset = Literal[
    "demo", "cifar10-small", "cifar10", "cifar10-birds", "benchmark", "mnist", "imagenet100",
    "imagenet",
]  # fmt: skip

NO_WEIGHTS = "none"  # As --victim-weights, it overrules the weights that a poison set records.
# What leaving each of these flags out means, so that spelling it out changes no record.
SWITCH_DEFAULTS = {
    "augment_poisoner": "on", "augment_victim": "on", "augment_views": "off", "bases": "random",
    "color_profiles": "apply", "photo_fit": "auto", "victim_recipe": "paper",
}  # fmt: skip

_POISONS = "a run folder, or an export of ours, of the poisoning benchmark or of forest"
_CACHE = platformdirs.user_cache_path("gtdp-jax")


def is_model(name: str) -> bool:
    return name in MODELS or re.fullmatch(r"\w[\w.]*:\w[\w.]*", name) is not None


def _check_model(source: str, name: str) -> None:
    if not is_model(name):
        raise InputError(
            f"{source} {name} is not a model. Choose from {', '.join(MODELS)}, or give your own as "
            "package.module:factory."
        )


def _check_epsilon(epsilon: float) -> None:
    if not 1 <= epsilon <= 255:
        guess = f" For {epsilon:g} of the range, give {max(1, round(epsilon * 255))}."
        raise InputError(
            f"--epsilon is in grey levels, from 1 to 255, not {epsilon:g}."
            + (guess if 0 < epsilon < 1 else "")
        )


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Train one clean classifier."""

    task: Task = flag("gtdp", "what to do")
    preset: Preset = flag("demo", "supplies defaults for the other flags", incidental=True)
    workdir: Path | None = flag(
        None, "the run folder, or gs://BUCKET/NAME; by default under runs/", incidental=True
    )
    seed: int = flag(0, "fixes every random draw", least=0)
    dataset: str = flag(
        "cifar10",
        "shapes (synthetic), cifar10, mnist, imagenet, tfds:NAME, class folders, or an .npz file",
    )
    data_dir: Path | None = flag(
        None, "where the data set is; by default it is downloaded to the cache", incidental=True
    )
    cache_dir: Path = flag(_CACHE, "for clean models and compiled programs", incidental=True)
    cache_size: float = flag(20.0, "gigabytes of clean models to keep", least=0, incidental=True)
    train_size: int | None = flag(None, "use only the first training images", least=1)
    test_size: int | None = flag(None, "use only the first test images", least=1)
    validation_size: int | None = option(
        "score on the last training images, and not train on them", least=1
    )
    image_size: int | None = option("crop and scale every image to this many pixels", least=1)
    photo_fit: Literal["auto", "crop", "pad"] | None = option(
        "crop a photo of another shape to its middle, or pad it; by default it is cropped unless "
        "that would cut away over half of it or most of its detail"
    )
    color_profiles: Literal["apply", "ignore"] | None = option(
        "convert photos with a colour profile to sRGB, which is the default, or read them as stored"
    )
    mirror: Switch | None = option(
        "whether augmentation mirrors images; by default only for published sets whose labels "
        "survive it, and not for your own"
    )
    imagenet: Literal["subset", "all"] | None = option(
        "crop and normalise as for ImageNet, and keep the paper's 100 classes or all"
    )
    stream_above: float | None = option(
        "gigabytes of pixels past which images stay in their files; by default 2", least=0
    )
    model: str = flag(
        "resnet18",
        f"the classifier, which in gtdp is the surrogate: {', '.join(MODELS)}, or "
        "package.module:factory",
    )
    weights: Path | None = flag(
        None,
        "fine-tune --model from a saved classifier, or from a ResNet-18 in safetensors or on "
        "Hugging Face, as timm/NAME or hf:OWNER/NAME",
        incidental=True,
    )
    epochs: int | None = flag(None, "of each training; by default the model's own", least=1)
    learning_rate: float | None = option("likewise; a tenth of it when fine-tuning", least=1e-12)
    batch_size: int | None = option("likewise", least=1)
    precision: Precision = flag(
        "auto", "of activations; auto is bfloat16 on accelerators that have it"
    )
    checkpoint_seconds: float = flag(60.0, "between checkpoints", least=0, incidental=True)
    distributed: bool = flag(
        False, "join the other hosts of a TPU pod, or a Slurm or Open MPI job", incidental=True
    )
    coordinator: str | None = flag(
        None, "or join them by hand: HOST:PORT of process 0", incidental=True
    )
    num_processes: int | None = flag(None, "with --coordinator", least=1, incidental=True)
    process_id: int | None = flag(None, "likewise, from 0", least=0, incidental=True)
    # These are no flags. `chosen` names those that the user gave, as against the ones filled in.
    chosen: tuple[str, ...] = flag((), "", incidental=True)
    # For a grid's trial: if its folder holds an outdated run, take another folder beside it.
    versioned: bool = flag(False, "", incidental=True)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            given, least = getattr(self, field.name), field.metadata["least"]
            for value in given if isinstance(given, tuple) else [given]:
                if isinstance(value, int | float) and not least <= value < 2**31:
                    limit = "below 2^31" if value >= 2**31 else f"at least {least}"
                    raise InputError(f"{flag_name(field.name)} must be {limit}, not {value}.")
        _check_model("--model", self.model)
        self._check_hosts()

    def _check_hosts(self) -> None:
        address, count, number = self.coordinator, self.num_processes, self.process_id
        if address is None or count is None or number is None:
            if (address, count, number) != (None, None, None):
                raise InputError("give all of --coordinator, --num-processes and --process-id.")
        elif not re.fullmatch(r".+:\d{1,5}", address):
            raise InputError(f"--coordinator is HOST:PORT, not {address}.")
        elif number >= count:
            raise InputError(f"--process-id counts from 0, so it must be below {count}.")
        if (self.distributed or address) and self.task in ("predict", "export", "perturb"):
            raise InputError(f"--task={self.task} runs on one host. Start it there alone.")

    def record(self, *, incidental: bool) -> dict[str, Any]:
        """The incidental settings, or the others, as JSON values."""
        values = self.record_as_spelled(incidental=incidental)
        return {k: v for k, v in values.items() if SWITCH_DEFAULTS.get(k, ...) != v}

    def record_as_spelled(self, *, incidental: bool) -> dict[str, Any]:
        values = {
            field.name: getattr(self, field.name)
            for field in dataclasses.fields(self)
            if field.metadata["incidental"] == incidental
            and not (field.metadata["optional"] and getattr(self, field.name) is None)
        }
        return {k: str(v) if isinstance(v, PurePath) else v for k, v in values.items()}


@dataclass(frozen=True, kw_only=True)
class TargetSettings(Settings):
    target: Path | None = flag(
        None,
        "photos of one object or of several, or test:N for a test image; shapes renders its own",
        incidental=True,
    )
    object: str | None = flag(
        None, "which of several objects; by default the seed draws one", incidental=True
    )
    subfolders: Literal["auto", "objects", "scenes"] = flag(
        "auto", "what --target's folders are; auto is scenes if they are named so", incidental=True
    )
    target_class: str | None = flag(None, "the object's true class: a name, a number, or from-name")
    adversarial_class: str = flag("random", "the class it should get: a name, a number or random")
    known_views: int = flag(10, "the poisoner's, per scene; the rest are held out", least=1)
    known_layout: Literal["even", "arc"] = flag("even", "spread the known views, or adjoin them")
    known_at: float | None = option("adjoin them at this place, from 0 to 1", least=0)
    known_files: tuple[str, ...] = flag((), "the known views by file name, instead")


@dataclass(frozen=True, kw_only=True)
class VictimSettings(TargetSettings):
    victims: tuple[str, ...] = flag((), "the victims' models; by default --model")
    victim_weights: Path | None = flag(
        None,
        "as --weights, for the victims and their controls; none trains from scratch",
        incidental=True,
    )
    victim_runs: int = flag(8, "victims per model, and as many clean controls", least=1)
    defense: tuple[str, ...] = flag(
        ("none",),
        f"what victims train with, each as NAME, NAME=STRENGTH or A+B: {', '.join(DEFENSES)}, or "
        "package.module:factory",
    )
    victim_recipe: Literal["paper", "benchmark"] | None = option(
        "how they train; by default as in the paper"
    )
    augment_victim: Switch | None = option("in the victims' training; by default on")
    # No flag: each victim model's epochs, once resolved, or as a poison set's run had them.
    victim_epochs: tuple[tuple[str, int], ...] = flag((), "", incidental=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.victims:
            _check_model("--victims", name)

    def record_as_spelled(self, *, incidental: bool) -> dict[str, Any]:
        values = super().record_as_spelled(incidental=incidental)
        return values if incidental else values | {"defense": " ".join(self.defense)}


@dataclass(frozen=True, kw_only=True)
class GtdpSettings(VictimSettings):
    """Craft poisons for one object, train victims on them, and count the views that flip."""

    recipe: Method = flag("paper", "the crafting method: G-TDP, our stronger one, or a baseline")
    bases: Literal["random", "aligned"] | None = option(
        "aligned lets the poisoner choose which images to change; by default random"
    )
    loss: Literal["cos", "ed", "add", "mul"] = flag("mul", "the distance between gradients")
    epsilon: float = flag(16.0, "the most that a pixel may change, in grey levels of 255", least=0)
    budget: float = flag(0.01, "the fraction of the training set to poison", least=0)
    steps: int = flag(250, "of crafting, per restart", least=1)
    retrains: int = flag(4, "times that the surrogate is trained anew while crafting", least=0)
    surrogate_epochs: int | None = option("if not --epochs; 0 takes --weights as they are", least=0)
    restarts: int = flag(1, "craft this many times and keep the best match", least=1)
    ensemble: int = flag(1, "surrogates to craft against at once", least=1)
    chunk_size: int | None = flag(
        None, "poisons in memory at once; by default to suit the device", least=1, incidental=True
    )
    augment_poisoner: Switch | None = option(
        "in crafting and the surrogates' training; by default on"
    )
    augment_views: Switch | None = option("in the target gradient; by default as --recipe has it")
    setup: Path | None = flag(
        None, "the poisoning benchmark's trials, pickled or as JSON", incidental=True
    )
    trial: int | None = option(
        "which of them gives the target and the bases; by default 0", least=0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.trial is not None and self.setup is None:
            raise InputError("--trial needs --setup: the poisoning benchmark's list of trials.")
        if self.bases == "aligned" and self.setup is not None:
            raise InputError("--setup fixes the bases. Leave out --bases.")
        if self.surrogate_epochs == 0 and (self.weights is None or self.retrains):
            raise InputError("--surrogate-epochs 0 needs --weights, and --retrains 0.")
        _check_epsilon(self.epsilon)
        if self.budget > 1:
            raise InputError(f"--budget is a fraction, such as 0.01 for 1%, not {self.budget:g}.")
        if self.retrains > self.steps:
            raise InputError(
                f"--retrains {self.retrains} is more retrainings than --steps {self.steps}. "
                "Lower the first or raise the second."
            )

    @property
    def passes(self) -> int:
        """How often crafting takes the poisons through a surrogate."""
        return self.steps * self.restarts * (1 if self.recipe == "strong" else self.ensemble)


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(VictimSettings):
    """Train victims on a saved poison set, under each defence. The set supplies defaults."""

    poisons: Path | None = flag(None, _POISONS, incidental=True)
    adversarial_class: str = flag("", "the class it should get; by default the poisons' own")


@dataclass(frozen=True, kw_only=True)
class ExportSettings(TargetSettings):
    """Write a poison set for other tools. The set supplies defaults."""

    poisons: Path | None = flag(None, _POISONS, incidental=True)
    format: Literal["folder", "npz", "benchmark"] = flag(
        "folder", "class folders of PNG files, arrays, or the poisoning benchmark's pickles"
    )
    contents: Literal["poisons", "all"] = flag(
        "poisons", "the poisons alone, or the whole data set"
    )
    out: Path | None = flag(None, "a new folder, or a new .npz file")


@dataclass(frozen=True, kw_only=True)
class PredictSettings(Settings):
    """Classify photos with a saved model, and print CSV."""

    checkpoint: Path | None = flag(None, "a train run's folder, a saved victim, or as --weights")
    images: Path | None = flag(None, "a photo, a folder of them at any depth, or an .npz file")


@dataclass(frozen=True, kw_only=True)
class EvasionSettings(Settings):
    """Train a generator that steers classifiers to any chosen class, and score it."""

    epochs: int | None = flag(25, "of the generator's training", least=1)
    learning_rate: float | None = option("the generator's; by default 0.001", least=1e-12)
    batch_size: int | None = option("the generator's; by default 128", least=1)
    train_on: tuple[str, ...] = flag(
        (), "the classifiers to train against: models, or saved ones; by default --model"
    )
    victims: tuple[str, ...] = flag((), "the classifiers to score on; by default those")
    classifier_epochs: int | None = flag(None, "by default each model's own", least=1)
    recipe: Literal["paper", "strong"] = flag("paper", "the method as printed, or improved")
    generator: Literal["auto", "dense", "conv", "small"] = flag(
        "auto", "the paper's for MNIST, its one for CIFAR-10, or ours for any data; auto picks"
    )
    weight: tuple[float, ...] = flag(
        (), "w, the price of distortion, or several; by default the recipe's", least=0
    )
    fidelity: tuple[float, ...] = flag(
        (), "adapt w in training to end at this fidelity score, or at several", least=1e-6
    )
    scale: float = flag(2.0, "s, the largest residual, on pixels from -1 to 1", least=1e-6)
    epsilon: float | None = flag(None, "a hard bound on any pixel's change, in grey levels")
    yardsticks: Switch = flag("on", "also score two other attacks, at equal distortion")
    pgd_size: int = flag(1000, "test images for the PGD yardstick", least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        for source, names in ("--train-on", self.train_on), ("--victims", self.victims):
            for name in names:
                if "/" not in name and not Path(name).exists():
                    _check_model(source, name)
        if self.epsilon is not None:
            _check_epsilon(self.epsilon)
        if self.fidelity and (len(self.weight) > 1 or 0 in self.weight):
            raise InputError("with --fidelity, --weight is where w starts. Give one, above 0.")


@dataclass(frozen=True, kw_only=True)
class PerturbSettings(Settings):
    """Steer photos to a class with a saved generator, and save them as PNG files."""

    checkpoint: Path | None = flag(None, "an upset or angri run's folder, or one of its generators")
    images: Path | None = flag(None, "a photo, a folder of them at any depth, or an .npz file")
    adversarial_class: str | None = flag(None, "the class to steer to, by name or number")
    out: Path | None = flag(None, "a new folder for the results")


@dataclass(frozen=True, kw_only=True)
class ReproduceSettings(Settings):
    """Run a grid of trials, and write its table. Any other flag goes to every trial."""

    experiment: str | None = flag(None, "a paper's, or a TOML file; without it, they are listed")
    seeds: int | None = flag(None, "per cell, from --seed on; by default the paper's", least=1)
    shard: str = flag("0/1", "I/N runs part I of N, counted from 0")
    summary_only: bool = flag(False, "run nothing, and write the table of what has finished")
    words: tuple[str, ...] = flag((), "", incidental=True)  # The whole command.


TASKS: dict[str, type[Settings]] = {
    "gtdp": GtdpSettings,
    "train": Settings,
    "predict": PredictSettings,
    "evaluate": EvaluateSettings,
    "export": ExportSettings,
    "upset": EvasionSettings,
    "angri": EvasionSettings,
    "perturb": PerturbSettings,
    "reproduce": ReproduceSettings,
}
