"""Trains on an exported folder in plain PyTorch, with none of this library, and scores the views.

gtdp --task=export --poisons RUN --format folder --contents all --out poisoned
python examples/pytorch_victim.py poisoned
"""

import json
import sys
from pathlib import Path

import torch
from torch import nn
from torchvision import datasets, transforms


def read(folder: Path) -> tuple[torch.Tensor, torch.Tensor, list[str]]:
    found = datasets.ImageFolder(folder, transforms.ToTensor())
    return torch.stack([image for image, _ in found]), torch.tensor(found.targets), found.classes


def shift_and_mirror(images: torch.Tensor) -> torch.Tensor:
    """The usual crop with four pixels of padding, from a window of its own for each image."""
    count, _, height, width = images.shape
    windows = nn.functional.pad(images, [4] * 4).unfold(2, height, 1).unfold(3, width, 1)
    crops = windows[torch.arange(count), :, torch.randint(9, (count,)), torch.randint(9, (count,))]
    return torch.where(torch.rand(count, 1, 1, 1) < 0.5, crops.flip(3), crops)


def main(root: Path, epochs: int = 10, seed: int = 0) -> None:
    torch.manual_seed(seed)
    images, labels, classes = read(root / "train")
    normalise = transforms.Normalize(images.mean((0, 2, 3)), images.std((0, 2, 3)))
    model, before = nn.Sequential(), 3
    for width in 16, 32, 64, 128:
        model.append(nn.Conv2d(before, width, 3, padding=1, bias=False))
        model.extend([nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(2)])
        before = width
    model.extend([nn.Flatten(), nn.LazyLinear(len(classes))])
    model(images[:2])

    optimiser = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=5e-4, nesterov=True)
    steps = epochs * -(-len(labels) // 64)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.1, steps, cycle_momentum=False)
    for _ in range(epochs):
        for batch in torch.randperm(len(labels)).split(64):
            optimiser.zero_grad()
            logits = model(shift_and_mirror(normalise(images[batch])))
            nn.functional.cross_entropy(logits, labels[batch]).backward()
            optimiser.step()
            schedule.step()

    manifest = json.loads((root / "manifest.json").read_text())
    adversarial = manifest["settings"]["adversarial_class"]
    with torch.no_grad():
        verdicts = model.eval()(normalise(read(root / "held_out")[0])).argmax(1)
    flipped = (verdicts == classes.index(adversarial)).float().mean()
    print(f"{flipped:.1%} of {len(verdicts)} held-out views are called {adversarial}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
