"""Videos and trackers' boxes."""
