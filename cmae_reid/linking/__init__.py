"""Linking tracks into people, on arrays. `linker.link_tracks` has the steps."""
