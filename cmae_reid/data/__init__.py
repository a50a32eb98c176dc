"""Samples and tracks, and the readers of images, tables, manifests and directories."""
