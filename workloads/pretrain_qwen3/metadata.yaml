general:
  workload: qwen3
  workload_type: pretrain
  framework: pytorch
  description: Qwen3 mixture-of-experts pretraining with expert and pipeline parallelism

run:
  resources: {time_limit: "1:00:00"}
  gpu_configs:
    any_gpu:
      model_configs:
        - {model_size: 30b, dtypes: [bf16], scales: [8, 16, 32, 64]}
        - {model_size: 235b, dtypes: [bf16], scales: [64, 128, 256, 512]}
      environment: {PYTORCH_ALLOC_CONF: "expandable_segments:True"}
    cpu:
      model_configs:
        - {model_size: tiny, dtypes: [fp32, bf16], scales: [1, 2, 4]}

params:
  seq_len: 4096
  max_steps: 30
  learning_rate: 0.0003
  min_learning_rate: 0.00003
  lr_schedule: cosine
  lr_warmup_fraction: 0.2
  weight_decay: 0.1
  adam_beta2: 0.95
params_by_gpu:
  any_gpu: {layout: auto, grad_accum: 8, compile: true, recompute_layers: auto}

sizes:
  # Qwen3-30B-A3B
  30b:
    architecture: &qwen3
      model_type: qwen3_moe
      num_hidden_layers: 48
      hidden_size: 2048
      num_attention_heads: 32
      num_key_value_heads: 4
      head_dim: 128
      moe_intermediate_size: 768
      num_experts: 128
      num_experts_per_tok: 8
      norm_topk_prob: true
      vocab_size: 151936
      rms_norm_eps: 0.000001
      initializer_range: 0.02
      rope_theta: 1000000.0
    # layout=auto keeps ep. Here the all-to-all stays in a node, and in 235b it crosses the network.
    params: {ep: 8}
  # Qwen3-235B-A22B
  235b:
    architecture:
      <<: *qwen3
      num_hidden_layers: 94
      hidden_size: 4096
      num_attention_heads: 64
      moe_intermediate_size: 1536
    params: {ep: 32, learning_rate: 0.00015}
    # Its pipeline's stages compile one after another.
    resources: {time_limit: "2:00:00"}
  tiny:
    stand_in: a tiny mixture of experts in place of Qwen3
    architecture:
      <<: *qwen3
      num_hidden_layers: 4
      hidden_size: 64
      num_attention_heads: 8
      head_dim: 16
      moe_intermediate_size: 32
      num_experts: 8
      num_experts_per_tok: 2
      vocab_size: 1024
    params: {seq_len: 64, batch_size: 2, grad_accum: 1, max_steps: 10, timing_warmup_steps: 2, learning_rate: 0.003, layout: manual, compile: false, recompute_layers: 0}
    host_memory_gb_per_rank: 2
    resources: {time_limit: "20"}
