# Market-1501's one split, with every query shrunk by 2, 3 or 4. Try features.backbone=CHECKPOINT.
dataset: {name: market1501, scale: [2, 3, 4]}
baselines: [none]
protocol: {trials: 1}
