# The paper's experiment at a sampling rate of 1/4: ELF for the image, dense colour SIFT for the patches.
# For five-fold selection of the three weights, add model.alpha=null model.lambda1=null model.lambda2=null.
dataset: {name: viper, scale: 4}
features: {descriptors: [elf]}
model: {solver: paper, alpha: 1, lambda1: 1.4, lambda2: 0.4, noise: 0.8, directions: 150}
patches:
  model: {solver: paper, alpha: 1, lambda1: 1.4, lambda2: 0.4, dim: 150}
baselines:
  - none
  - kissme
  - cca
  - uncoupled
  - xqda
  - {name: lomo_xqda, method: xqda, descriptors: [lomo]}
  - {name: gog_xqda, method: xqda, descriptors: [gog]}
