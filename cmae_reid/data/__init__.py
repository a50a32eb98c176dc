"""Readers of images, boxes, labels and data sets."""
