"""The benchmarks: public and synthetic data sets, and their trials."""
