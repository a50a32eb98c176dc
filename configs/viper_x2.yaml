# VIPeR, with each side of the probes shrunk by 2.
dataset: {name: viper, scale: 2}
baselines: [none, xqda]
