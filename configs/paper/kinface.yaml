# The paper's kinship experiment, with its solver and its weights.
# What it leaves open is chosen inside each training fold, by the AUC of the families held out of it.
dataset: {name: ub_kinface}
features: {descriptors: [gabor]}
model:
  solver: paper
  alpha: 10
  lambda1: 10
  lambda2: 0.1
  directions: [15, 20, 30, 50]
  hidden: [0.75, 1]
  noise: [0.1, 0.5]
  unit_length: [false, true]
  choose_by: auc
baselines: [none, lmnn, itml, scdl, xqda, nrml, no_bridge]
protocol: {trials: 5}
