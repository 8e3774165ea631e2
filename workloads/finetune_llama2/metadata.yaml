general:
  workload: llama2
  workload_type: finetune
  framework: pytorch
  description: Llama 2 instruction tuning with QLoRA or LoRA, on GPUs as small as a T4

reads_conversations: true

run:
  resources: {time_limit: "1:00:00"}
  gpu_configs:
    any_gpu:
      model_configs:
        - {model_size: 7b, dtypes: [bf16, fp16], scales: [1, 2, 4, 8]}
      environment: {PYTORCH_ALLOC_CONF: "expandable_segments:True"}
    cpu:
      model_configs:
        - {model_size: tiny, dtypes: [fp32, bf16, fp16, fp8], scales: [1, 2, 4]}
        - {model_size: 135m, dtypes: [fp32, bf16, fp16], scales: [1, 2, 4]}

params:
  adapter: qlora
  batch_size: 2
  learning_rate: 0.0002
  lr_warmup_fraction: 0.1

sizes:
  7b:
    architecture:
      model_type: llama
      num_hidden_layers: 32
      hidden_size: 4096
      num_attention_heads: 32
      intermediate_size: 11008
      vocab_size: 32000
    params:
      model: meta-llama/Llama-2-7b-hf
      dataset: databricks/databricks-dolly-15k
      grad_accum: 4
    params_by_gpu:
      any_gpu: {compile: true, recompute_layers: auto, merge_micro_batches: true}
    host_memory_gb_per_rank: 14
  135m:
    stand_in: SmolLM2-135M in place of Llama 2
    architecture: {model_type: llama, num_hidden_layers: 30, hidden_size: 576, num_attention_heads: 9, num_key_value_heads: 3, intermediate_size: 1536, vocab_size: 49152, tie_word_embeddings: true}
    params: {model: HuggingFaceTB/SmolLM2-135M-Instruct, max_steps: 20, timing_warmup_steps: 2}
    host_memory_gb_per_rank: 3.5
  tiny:
    architecture: {model_type: llama, num_hidden_layers: 2, hidden_size: 64, num_attention_heads: 4, intermediate_size: 128, vocab_size: 272}
    params: {num_examples: 256, max_steps: 10, timing_warmup_steps: 2, learning_rate: 0.005}
    host_memory_gb_per_rank: 2
    resources: {time_limit: "20"}
