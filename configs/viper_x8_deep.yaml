# viper_x8, with stripes of three frozen backbones added.
dataset: {name: viper, scale: 8}
features:
  descriptors:
    - gog
    - {name: stripes, weight: 2}
    - {name: timm, model: vit_small_patch14_dinov2.lvd142m, stages: [1, 3, 5, 8], size: [168, 70], mirror: false}
    - {name: timm, model: convnext_tiny.fb_in22k, stages: [2], mirror: false}
    - {name: timm, model: resnet50.a1_in1k, stages: [3], mirror: false}
