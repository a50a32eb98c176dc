# MLR-VIPeR: each probe is shrunk by 2, 3 or 4, and the model is not told which.
dataset: {name: viper, scale: [2, 3, 4]}
baselines: [none, xqda]
