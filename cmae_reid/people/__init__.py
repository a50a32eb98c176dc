"""The files in the output directory of `link`."""
