"""The fit for two domains, a sharp gallery and degraded probes, with one encoder for each. `fit` lists the steps."""
