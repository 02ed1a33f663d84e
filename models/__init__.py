"""Flax Linen classifiers, with PyTorch's initial weights and padding, as the paper used them."""

from .classifier import Classifier
from .convnet import ConvNet64
from .foreign import Foreign
from .levit import LeViT384
from .mobilenet import MobileNetV2
from .resnet import ResNet18
from .small import SmallNet
from .swin import SwinV2
from .vgg import VGG11

__all__ = [
    "VGG11",
    "Classifier",
    "ConvNet64",
    "Foreign",
    "LeViT384",
    "MobileNetV2",
    "ResNet18",
    "SmallNet",
    "SwinV2",
]
