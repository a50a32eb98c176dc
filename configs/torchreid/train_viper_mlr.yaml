# Fine-tune OSNet on MLR-VIPeR, with the stage at each evaluation. Everything but `cmae` is a stock torchreid config.
model:
  name: osnet_x0_25
  pretrained: true  # To start from a re-identification checkpoint instead, add: model.load_weights PATH

data:
  sources: [viper_mlr]
  targets: [viper_mlr, viper_x8]
  transforms: [random_flip]
  save_dir: log/train_viper_mlr

train:
  optim: amsgrad
  lr: 0.001
  max_epoch: 12
  batch_size: 32
  fixbase_epoch: 2
  lr_scheduler: cosine
  print_freq: 19

test:
  batch_size: 16
  dist_metric: cosine

cmae:
  enabled: true
