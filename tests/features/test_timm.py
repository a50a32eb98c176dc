import pickle

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torchvision import transforms

from cmae_reid import CMAEError
from cmae_reid.data.synthetic import draw_pedestrian
from cmae_reid.features.extractor import Extractor

MODEL = "resnet18.a1_in1k"


@pytest.mark.network
@pytest.mark.slow
def test_timm_descriptor_equals_timm_and_reloads_without_download(monkeypatch):
    images = [draw_pedestrian(person, 0) for person in range(10)]
    extractor = Extractor([{"name": "timm", "model": MODEL, "stages": [2], "grid": [3, 2], "mirror": False}])
    network = timm.create_model(MODEL, pretrained=True, features_only=True).eval()
    normalise = transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
    prepare = transforms.Compose([Image.fromarray, transforms.Resize((192, 96)), transforms.ToTensor(), normalise])
    with torch.no_grad():
        maps = network(torch.stack([prepare(image) for image in images]))[2]
    expected = maps.reshape(10, 128, 3, 8, 2, 6).mean(dim=(3, 5)).flatten(1)
    np.testing.assert_allclose(extractor(images) ** 2, expected, atol=1e-4)
    monkeypatch.delattr("timm.models._builder.load_pretrained")
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(extractor))(images), extractor(images))


def test_timm_descriptor_names_unknown_model():
    with pytest.raises(CMAEError, match="resnet1"):
        Extractor([{"name": "timm", "model": "resnet1"}])


@pytest.mark.network
@pytest.mark.slow
def test_timm_descriptor_has_heights_only_for_stripes():
    stripes, grid = (Extractor([{"name": "timm", "model": MODEL, "stages": [1], "grid": [4, n]}]) for n in (1, 2))
    image = draw_pedestrian(0, 0)
    moved = np.subtract(*stripes([image, np.vstack([image[:96], 255 - image[96:]])])) ** 2
    assert np.average(stripes.heights, weights=moved) > 0.75
    assert np.isnan(grid.heights).all()
