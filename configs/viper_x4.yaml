# VIPeR, with each side of the probes shrunk by 4.
dataset: {name: viper, scale: 4}
baselines: [none, xqda]
