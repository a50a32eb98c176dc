"""A message names an option as the running interface spells it."""

import numpy as np
import pytest

from cmae_reid import InputError, fit
from cmae_reid.errors import format_call, format_option, use_flags


def test_error_names_flag_on_command_line_and_parameter_in_python(assert_refused, tmp_path):
    np.save(gallery := tmp_path / "gallery.npy", np.eye(3))
    arguments = "fit", "--gallery", gallery, "--input-size", "64x32", "--out", tmp_path / "model"
    assert_refused("Error: --input-size has no effect", *arguments)
    with pytest.raises(InputError, match=r"^`input_size` has no effect"):
        fit(gallery, input_size="64x32")


def test_values_and_irregular_flags_are_formatted():
    def format_examples():
        return [
            format_option("layout", "{track}"),
            format_option("folders", flag="--folder"),
            format_call("fit", "site"),
        ]

    assert format_examples() == ["`layout='{track}'`", "`folders`", "fit(site=...)"]
    with use_flags():
        assert format_examples() == ["--layout '{track}'", "--folder", "fit --site"]
