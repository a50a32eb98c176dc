# The paper's experiment at a sampling rate of 1/2: ELF for the image, dense colour SIFT for the patches.
# To choose the three weights too, add model.alpha=null model.lambda1=null model.lambda2=null.
dataset: {name: viper, scale: 2}
features: {descriptors: [elf]}
model:
  solver: paper
  alpha: 1
  lambda1: 1.4
  lambda2: 0.4
  # What the paper leaves open is chosen among each trial's training people.
  directions: [100, 10, 20, 50, 150]
  hidden: [0.5, 0.75]
  noise: [0.5, 0.8]
  unit_length: [false, true]
  dim: 150
  folds: 3
patches:
  model: {solver: paper, alpha: 1, lambda1: 1.4, lambda2: 0.4, dim: 150}
baselines:
  - none
  - lmnn
  - itml
  - kissme
  - scdl
  - cca
  - uncoupled
  - xqda
  - {name: lomo_xqda, method: xqda, descriptors: [lomo]}
  - {name: gog_xqda, method: xqda, descriptors: [gog]}
