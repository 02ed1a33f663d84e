"""Flax Linen classifiers, with PyTorch's initial weights and padding, as the paper used them."""

from .classifier import Classifier
from .convnet import ConvNet64
from .resnet import ResNet18
from .small import SmallNet
from .vgg import VGG11

__all__ = ["VGG11", "Classifier", "ConvNet64", "ResNet18", "SmallNet"]
