general:
  workload: chess
  workload_type: finetune
  framework: pytorch
  description: Full fine-tuning of CodeLlama on chess games

run:
  resources: {time_limit: "1:00:00"}
  gpu_configs:
    any_gpu:
      model_configs:
        - {model_size: 7b, dtypes: [bf16], scales: [1, 2, 4, 8, 16]}
      environment: {PYTORCH_ALLOC_CONF: "expandable_segments:True"}
    cpu:
      model_configs:
        - {model_size: tiny, dtypes: [fp32, bf16, fp16, fp8], scales: [1, 2, 4]}
        - {model_size: 135m, dtypes: [fp32, bf16, fp16], scales: [1, 2, 4]}

extra_params:
  eval_examples: {type: int, default: 0, minimum: 0, help: number of games held out to measure legal next moves}

modules:
  chess: {dataset: "synthetic|.*\\.(pgn|PGN)", eval_examples: "[1-9].*"}

params:
  learning_rate: 0.00001
  lr_warmup_fraction: 0.1
  seq_len: 1024
  master_weights: false

sizes:
  7b:
    architecture:
      model_type: llama
      num_hidden_layers: 32
      hidden_size: 4096
      num_attention_heads: 32
      intermediate_size: 11008
      vocab_size: 32016
    params: {model: codellama/CodeLlama-7b-hf, grad_accum: 8}
    params_by_gpu:
      any_gpu: {compile: true, recompute_layers: auto, merge_micro_batches: true}
    # bf16 weights barely learn at this learning rate, but fp32 weights and optimizer state need 108 GB.
    gpu_layouts:
      - {strategy: fsdp2, master_weights: true}
      - {master_weights: true}
      - {strategy: fsdp2}
  135m:
    stand_in: SmolLM2-135M in place of CodeLlama
    architecture: {model_type: llama, num_hidden_layers: 30, hidden_size: 576, num_attention_heads: 9, num_key_value_heads: 3, intermediate_size: 1536, vocab_size: 49152, tie_word_embeddings: true}
    params: {model: HuggingFaceTB/SmolLM2-135M-Instruct, num_examples: 256, max_steps: 20, timing_warmup_steps: 2, learning_rate: 0.0001}
    host_memory_gb_per_rank: 3.5
  tiny:
    architecture: {model_type: llama, num_hidden_layers: 2, hidden_size: 64, num_attention_heads: 4, intermediate_size: 128, vocab_size: 272}
    params: {num_examples: 64, batch_size: 2, max_steps: 10, timing_warmup_steps: 2, learning_rate: 0.003}
    host_memory_gb_per_rank: 2
    resources: {time_limit: "20"}
