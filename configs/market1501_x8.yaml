# Market-1501's one split, with each side of every query shrunk by 8. Try features.backbone=CHECKPOINT.
dataset: {name: market1501, scale: 8}
baselines: [none]
protocol: {trials: 1}
