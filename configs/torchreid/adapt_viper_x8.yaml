# Adapt an existing checkpoint to low-resolution queries, with no training. Add: model.load_weights PATH
model:
  name: osnet_x0_25
  load_weights: osnet_x0_25_msmt17.pth

data:
  sources: [viper_x8]
  targets: [viper_x8]
  save_dir: log/adapt_viper_x8

test:
  evaluate: true
  batch_size: 16
  dist_metric: cosine

cmae:
  enabled: true
