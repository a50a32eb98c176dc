"""The fit for a site, with one encoder for each of any number of cameras. `fit` lists the steps."""
