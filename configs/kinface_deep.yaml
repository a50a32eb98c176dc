# kinface, with grids from a frozen ConvNeXt added. The faces are grey, so that a photo's tint is no clue.
dataset: {name: ub_kinface}
features:
  descriptors:
    - gabor
    - {name: timm, model: convnext_tiny.fb_in22k, stages: [1, 2, 3], size: [128, 128], grid: [3, 3], grey: true, weight: [1, 2]}
baselines: [none, xqda, nrml, no_bridge]
protocol: {trials: 5}
