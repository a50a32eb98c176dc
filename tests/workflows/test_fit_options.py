"""`fit` refuses an option that would have no effect."""

import numpy as np
import pytest


@pytest.mark.parametrize("input_option", ["--site", "--gallery"])
@pytest.mark.parametrize(
    "option",
    [
        ["--scheduler", "unused"],
        ["--device", "cuda"],
        ["--refine-steps", "5"],
        ["features.descriptors=[gog]"],
        ["features.cache_gb=1"],
        ["dataset.scale=4"],
        ["protocol.seed=1"],
    ],
)
def test_fit_refuses_option_without_effect_on_features(cli, tmp_path, input_option, option):
    path = tmp_path / "features.npz"
    np.savez(path, features=np.random.default_rng(0).normal(size=(20, 8)), camid=np.arange(20) % 2)
    expected = "has no effect" if "--refine-steps" not in option else "--refine-steps needs a backbone"
    result = cli("fit", input_option, path, "--out", tmp_path / "model", *option)
    assert result.status == 1 and expected in result.err and option[0].partition("=")[0] in result.err
