# UB KinFace: five folds of 40 families, from the raw photos.
dataset: {name: ub_kinface}
features: {descriptors: [gabor]}
baselines: [none, xqda, nrml, no_bridge]
protocol: {trials: 5}
