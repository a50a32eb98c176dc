"""Descriptors: images in, rows of features out."""
