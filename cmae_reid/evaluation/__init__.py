"""Trials on labelled images, and their reports."""
