general:
  workload: custom
  workload_type: pretrain
  framework: pytorch
  description: Pretraining of your own model, from its transformers config.json

run:
  resources: {time_limit: "2:00:00"}
  gpu_configs:
    any_gpu:
      model_configs:
        - {model_size: config, dtypes: [bf16, fp8, fp16, fp32], scales: [1], by_name_only: true}
      environment: {PYTORCH_ALLOC_CONF: "expandable_segments:True"}
    cpu:
      model_configs:
        - {model_size: config, dtypes: [fp32, bf16, fp16, fp8], scales: [1], by_name_only: true}

extra_params:
  model: {type: str, default: random, path: true, help: "required: a config.json, its folder or a hub id"}
  model_hash: {type: str, default: none, help: "hash of the config, so that an edited config counts as a different benchmark"}

params:
  # Lowered to the model's maximum length or sliding window, if that is shorter.
  seq_len: 4096
  max_steps: 30
  learning_rate: 0.0003
  min_learning_rate: 0.00003
  lr_schedule: cosine
  lr_warmup_fraction: 0.2
  weight_decay: 0.1
  adam_beta2: 0.95
params_by_gpu:
  any_gpu: {layout: auto, grad_accum: 4, compile: true, recompute_layers: auto}

sizes:
  config: {}
