general:
  workload: gpt3
  workload_type: pretrain
  framework: pytorch
  description: GPT-3 pretraining with tensor and data parallelism, on Trainium and GPUs

run:
  node_logs: true
  resources: {time_limit: "2:00:00"}
  gpu_configs:
    trn1:
      model_configs:
        - {model_size: 5b, dtypes: [bf16], scales: [32, 64, 128, 256, 512]}
      environment:
        <<: &neuron
          FI_PROVIDER: efa
          FI_EFA_USE_DEVICE_RDMA: "1"
          FI_EFA_FORK_SAFE: "1"
          NEURON_RT_EXEC_TIMEOUT: "600"
        NEURON_RT_STOCHASTIC_ROUNDING_EN: "1"
        NEURON_FUSE_SOFTMAX: "1"
        NEURON_NUM_RECENT_MODELS_TO_KEEP: "3"
    trn2:
      model_configs:
        - {model_size: 5b, dtypes: [bf16], scales: [32, 64, 128, 256, 512]}
      environment: *neuron
    any_gpu:
      model_configs:
        - {model_size: 5b, dtypes: [bf16], scales: [8, 16, 32, 64, 128, 256, 512]}
      environment: {PYTORCH_ALLOC_CONF: "expandable_segments:True"}
    cpu:
      model_configs:
        - {model_size: tiny, dtypes: [fp32, bf16, fp16, fp8], scales: [1, 2, 4]}

params:
  learning_rate: 0.00012
  min_learning_rate: 0.000012
  lr_schedule: cosine
  lr_warmup_fraction: 0.00125
  weight_decay: 0.1
  adam_beta2: 0.95
  keep_unsharded: true
  tensorboard: true

sizes:
  5b:
    architecture: &gpt
      model_type: gpt2
      num_hidden_layers: 24
      hidden_size: 4096
      num_attention_heads: 32
      intermediate_size: 16384
      max_position_embeddings: 2048
      vocab_size: 50257
      # 128 × 8. It is the same for every tp, so that the loss does not depend on tp.
      pad_vocab_to: 1024
      tie_word_embeddings: true
      layer_norm_epsilon: 0.00001
      activation_function: gelu
      attn_pdrop: 0
      resid_pdrop: 0
      embd_pdrop: 0
      initializer_range: 0.006
    params: {tp: 8, seq_len: 2048, global_batch_size: 1024, max_steps: 30, lr_decay_steps: 123977}
    params_by_gpu:
      # Stochastic rounding makes master weights unnecessary.
      trn1: {master_weights: false}
      any_gpu: {tp: 1, compile: true, recompute_layers: auto, merge_micro_batches: true}
    gpu_layouts:
      - {batch_size: 2, recompute_layers: 0}
      - {recompute_layers: 0}
      - {keep_unsharded: false}
  tiny:
    stand_in: a tiny GPT in place of GPT-3
    architecture:
      <<: *gpt
      num_hidden_layers: 2
      hidden_size: 64
      num_attention_heads: 4
      intermediate_size: 256
      max_position_embeddings: 256
    params: {seq_len: 32, global_batch_size: 8, max_steps: 10, timing_warmup_steps: 2, learning_rate: 0.003}
    host_memory_gb_per_rank: 2
    resources: {time_limit: "20"}
