general:
  workload: llama3.1
  workload_type: pretrain
  framework: pytorch
  description: Llama 3.1 pretraining with FSDP2 and tensor, context and pipeline parallelism

run:
  resources: {time_limit: "1:00:00"}
  gpu_configs:
    any_gpu:
      model_configs:
        - {model_size: 8b, dtypes: [bf16, fp8], scales: [8, 16, 32, 64, 128]}
        - {model_size: 70b, dtypes: [bf16, fp8], scales: [32, 64, 128, 256, 512]}
        - {model_size: 405b, dtypes: [bf16, fp8], scales: [128, 256, 512, 1024]}
        - {model_size: 1b, dtypes: [bf16, fp8], scales: [1, 2, 4, 8], by_name_only: true}
      environment: {PYTORCH_ALLOC_CONF: "expandable_segments:True"}
    cpu:
      model_configs:
        - {model_size: tiny, dtypes: [fp32, bf16, fp16, fp8], scales: [1, 2, 4]}

params:
  seq_len: 8192
  max_steps: 30
  learning_rate: 0.0003
  min_learning_rate: 0.00003
  lr_schedule: cosine
  lr_warmup_fraction: 0.2
  weight_decay: 0.1
  adam_beta2: 0.95
params_by_gpu:
  any_gpu: {compile: true, recompute_layers: auto, merge_micro_batches: true}

sizes:
  8b:
    architecture: &llama
      model_type: llama
      num_hidden_layers: 32
      hidden_size: 4096
      num_attention_heads: 32
      num_key_value_heads: 8
      intermediate_size: 14336
      vocab_size: 128256
      rms_norm_eps: 0.00001
      initializer_range: 0.02
      rope_theta: 500000.0
      rope_scaling: &scaling
        rope_type: llama3
        factor: 8.0
        low_freq_factor: 1.0
        high_freq_factor: 4.0
        original_max_position_embeddings: 8192
    params: {grad_accum: 2}
    gpu_layouts:
      - {reshard_weights: false, recompute_layers: 0}
  70b:
    architecture:
      <<: *llama
      num_hidden_layers: 80
      hidden_size: 8192
      num_attention_heads: 64
      intermediate_size: 28672
    # tp, batch_size and grad_accum set the global batch, which layout=auto then keeps.
    params: {tp: 8, batch_size: 4, grad_accum: 4, learning_rate: 0.00015}
    params_by_gpu:
      any_gpu: {layout: auto}
      gb200: {tp: 4, grad_accum: 2}
      gb300: {tp: 4, grad_accum: 2}
  405b:
    architecture:
      <<: *llama
      num_hidden_layers: 126
      hidden_size: 16384
      num_attention_heads: 128
      intermediate_size: 53248
    params: {tp: 8, grad_accum: 8, learning_rate: 0.00008}
    params_by_gpu:
      any_gpu: {layout: auto}
      gb200: {tp: 4, grad_accum: 4}
      gb300: {tp: 4, grad_accum: 4}
    resources: {time_limit: "2:00:00"}
  # The shape of Llama 3.2 1B.
  1b:
    architecture:
      <<: *llama
      num_hidden_layers: 16
      hidden_size: 2048
      intermediate_size: 8192
      tie_word_embeddings: true
      rope_scaling: {<<: *scaling, factor: 32.0}
    params: {grad_accum: 4}
    gpu_layouts:
      - {reshard_weights: false, recompute_layers: 0}
    host_memory_gb_per_rank: 16
  tiny:
    stand_in: a tiny Llama in place of Llama 3.1
    architecture:
      <<: *llama
      num_hidden_layers: 2
      hidden_size: 128
      num_attention_heads: 8
      num_key_value_heads: 4
      intermediate_size: 256
      vocab_size: 1024
    params: {seq_len: 64, batch_size: 2, max_steps: 10, timing_warmup_steps: 2, learning_rate: 0.003, compile: false, recompute_layers: 0, merge_micro_batches: false}
    host_memory_gb_per_rank: 2
    resources: {time_limit: "20"}
