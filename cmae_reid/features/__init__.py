"""Descriptors, which map images to rows of features."""
