# What `cmae-reid demo` runs: drawn people with a track on each of two cameras, and no labels across them.
dataset: {name: synthetic, scale: 8}
features: {cache_gb: 0}
baselines: [none, ridge]
protocol: {trials: 3, labels: tracks}
