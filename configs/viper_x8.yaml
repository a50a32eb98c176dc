# VIPeR, with each side of the probes shrunk by 8.
dataset: {name: viper, scale: 8}
baselines: [none, xqda]
