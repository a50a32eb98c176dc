"""Link a site's tracks into people from a DataFrame, then search for one track. Nothing is written.

    python examples/link_site.py crops/manifest.csv [BACKBONE]

The manifest has the columns path, camid, track and time. Without a backbone, colour stripes are the features.
"""

import sys
from pathlib import Path

import pandas as pd

from cmae_reid import fit, index, link, search

manifest = Path(sys.argv[1])
backbone = sys.argv[2] if len(sys.argv) > 2 else None

table = pd.read_csv(manifest, dtype=str)
table["path"] = [manifest.parent / path for path in table["path"]]

matcher = fit(site=table, backbone=backbone, descriptors=[] if backbone else ["stripes"]).matcher
people = link(table, model=matcher).to_pandas()
print(f"{len(people)} tracks show {people['person'].nunique()} people.")

first = table.iloc[0]
track = table[(table["camid"] == first["camid"]) & (table["track"] == first["track"])]
gallery = index(matcher, table).gallery
matches = search(gallery, track, k=3, by_track=True, other_cameras=True, by_gallery_track=True).to_pandas()
print(matches[["rank", "camid", "track", "distance"]])
