general:
  workload: granite
  workload_type: finetune
  framework: pytorch
  description: Granite 3.3 function calling, with QLoRA and FSDP

reads_conversations: true

run:
  resources: {time_limit: "1:00:00"}
  gpu_configs:
    any_gpu:
      model_configs:
        - {model_size: 2b, dtypes: [bf16, fp16, fp8], scales: [1, 2, 4, 8, 16]}
      environment: {PYTORCH_ALLOC_CONF: "expandable_segments:True"}
    cpu:
      model_configs:
        - {model_size: tiny, dtypes: [fp32, bf16, fp16, fp8], scales: [1, 2, 4]}
        - {model_size: 135m, dtypes: [fp32, bf16, fp16], scales: [1, 2, 4]}
        - {model_size: 2b, dtypes: [fp32, bf16], scales: [1], by_name_only: true}

extra_params:
  eval_examples: {type: int, default: 0, minimum: 0, help: number of rows held out to measure how many tool calls are valid and exact}

params:
  learning_rate: 0.00006
  lr_warmup_fraction: 0.1
  epochs: 3

sizes:
  2b:
    architecture:
      model_type: granite
      num_hidden_layers: 40
      hidden_size: 2048
      num_attention_heads: 32
      num_key_value_heads: 8
      intermediate_size: 8192
      vocab_size: 49159
      tie_word_embeddings: true
    params:
      model: ibm-granite/granite-3.3-2b-instruct
      adapter: qlora
      strategy: fsdp
      batch_size: 16
      grad_accum: 4
    params_by_dtype:
      # Transformer Engine's layers would break the graph at every adapter.
      fp8: {batch_size: 2, merge_micro_batches: false, compile: false}
    params_by_gpu:
      any_gpu: {compile: true, recompute_layers: auto, merge_micro_batches: true}
      cpu: {batch_size: 1, grad_accum: 1, max_steps: 3, timing_warmup_steps: 1, gradient_checkpointing: true}
    host_memory_gb_per_rank: 12
  135m:
    stand_in: SmolLM2-135M in place of Granite
    architecture: {model_type: llama, num_hidden_layers: 30, hidden_size: 576, num_attention_heads: 9, num_key_value_heads: 3, intermediate_size: 1536, vocab_size: 49152, tie_word_embeddings: true}
    params: {model: HuggingFaceTB/SmolLM2-135M-Instruct, adapter: lora, num_examples: 512, max_steps: 12, timing_warmup_steps: 2, learning_rate: 0.002}
    host_memory_gb_per_rank: 3.5
  tiny:
    architecture: {model_type: granite, num_hidden_layers: 2, hidden_size: 64, num_attention_heads: 4, num_key_value_heads: 2, intermediate_size: 128, vocab_size: 272, tie_word_embeddings: true, attention_multiplier: 0.25, logits_scaling: 0.5}
    # Its tokens are bytes and the tool list comes before the first reply, so it needs a long seq_len.
    params: {adapter: lora, seq_len: 2048, num_examples: 64, max_steps: 10, timing_warmup_steps: 2, learning_rate: 0.005}
    host_memory_gb_per_rank: 2
    resources: {time_limit: "20"}
