"""Adapt a torchreid model to small probes, save it, and search with it.

    python examples/adapt_torchreid_model.py osnet_x0_25_msmt17.pth gallery/ probes/ adapted.cmae

Each directory has a subdirectory for each person.
"""

import sys

import torchreid

from cmae_reid import fit, index, search
from cmae_reid_torchreid import load_weights

checkpoint, gallery_directory, probe_directory, model_path = sys.argv[1:]

network = torchreid.models.build_model("osnet_x0_25", num_classes=1, pretrained=False)
load_weights(network, checkpoint)

result = fit(gallery_directory, probe_directory, backbone=network, input_size="256x128", portable=True, out=model_path)
print(result.to_pandas())  # Cross-validated: "none" is the network alone, and "cmae" the adapted model.

gallery = index(result.matcher, gallery_directory).gallery
matches = search(gallery, probe_directory, k=1).to_pandas()
print(matches[["probe", "pid", "distance"]].head())
