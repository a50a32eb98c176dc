from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from cmae_reid.adapters import adapt
from cmae_reid.backbones import Backbone
from cmae_reid.data.degrade import Degradation
from cmae_reid.data.synthetic import draw_pedestrian

SIZE = (128, 48)


class Block(nn.Module):
    """As in a ResNet: one in-place activation is used twice, and a connection passes over the first use."""

    def __init__(self, width):
        super().__init__()
        self.first, self.second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.relu = nn.ReLU(inplace=True)

    def forward(self, maps):
        out = self.second(self.relu(self.first(maps)))
        out += maps
        return self.relu(out)


@pytest.fixture(scope="session")
def build_network():
    def build_module():
        torch.manual_seed(0)
        stem = nn.Conv2d(3, 16, 5, 2, 2), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)
        body = Block(16), nn.Conv2d(16, 24, 3, 2, 1), nn.ReLU(), Block(24)
        return nn.Sequential(*stem, *body, nn.AvgPool2d((4, 6)), nn.Flatten(), nn.Linear(96, 32))

    return build_module


@pytest.fixture(scope="session")
def shrink():
    return lambda image, area: Degradation((image.shape[0] * image.shape[1] / area) ** 0.5).shrink(image)


@pytest.fixture(scope="session")
def people():
    """Drawn people to train on, and others to test on: sharp, and shrunk by 4 and by 8."""
    train, sharp = (
        [draw_pedestrian(person, 0) for person in range(60)],
        [draw_pedestrian(person, 0) for person in range(60, 68)],
    )
    small, tiny = ([Degradation(scale).shrink(image) for image in sharp] for scale in (4, 8))
    mixed = [image for views in zip(sharp, small, tiny, strict=True) for image in views]
    areas = [image.shape[0] * image.shape[1] for image in mixed]
    return SimpleNamespace(train=train, sharp=sharp, small=small, tiny=tiny, mixed=mixed, areas=areas)


@pytest.fixture(scope="session")
def toy_network(build_network):
    return Backbone.from_module(build_network(), SIZE)


@pytest.fixture(scope="session")
def adapted_backbone(toy_network, people, shrink):
    return adapt(toy_network, people.train, people.areas, shrink)


@pytest.fixture(scope="session")
def toy_network_file(toy_network, tmp_path_factory):
    path = tmp_path_factory.mktemp("graphs") / "toy.onnx"
    path.write_bytes(toy_network.graph.definition.tobytes())
    return path


@pytest.fixture(scope="session")
def omz(shared):
    return shared / "models" / "person-reidentification-retail-0277.xml"


@pytest.fixture(scope="session")
def preprocess():
    """torchreid's test transform."""
    from PIL import Image
    from torchvision import transforms

    def transform_images(images, size=SIZE):
        normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        steps = transforms.Compose([Image.fromarray, transforms.Resize(size), transforms.ToTensor(), normalise])
        return torch.stack([steps(np.asarray(image)) for image in images])

    return transform_images
