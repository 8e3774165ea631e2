general:
  workload: serving
  workload_type: inference
  description: Throughput and latency of a vLLM, SGLang or llama.cpp server on each device, under AIPerf's load

run:
  process_group: false
  launch_script: check.py
  resources: {time_limit: "60", max_requeues: 0}
  gpu_configs:
    any_gpu:
      model_configs:
        - {model_size: 8b, dtypes: [bf16], fallback_dtype: fp16, scales: [1], by_name_only: true}
    cpu:
      model_configs:
        - {model_size: 135m, dtypes: [fp32], scales: [1], by_name_only: true}

params_by_gpu:
  cpu: {engine: llama.cpp}

sizes:
  # The load of NVIDIA's AI Cluster Runtime, with MLPerf's limits for an 8B model in a server.
  8b:
    params:
      model: Qwen/Qwen3-8B
      input_tokens: 128
      output_tokens: 128
      concurrency: 256
      warmup_waves: 1
      waves: 8
      max_ttft_ms: 2000
      max_tpot_ms: 100
  135m:
    params:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      input_tokens: 32
      output_tokens: 32
      concurrency: 4
      levels: 2
      waves: 4
    # On a GPU, a short reply would end sooner than AIPerf can send the next request.
    params_by_gpu: {any_gpu: {output_tokens: 256}}
    host_memory_gb_per_rank: 4
