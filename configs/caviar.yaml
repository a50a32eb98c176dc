# CAVIAR: a real far camera. Try features.backbone=omz-0277, and protocol.labels=tracks or none.
dataset: {name: caviar}
baselines: [none, xqda]
