# Your own labelled images. --root is a manifest, or a folder that holds gallery/ and probes/.
dataset: {name: own}
baselines: [none, xqda]
