general:
  workload: nodes
  workload_type: microbenchmark
  framework: pytorch
  description: Matmul, all-reduce and node-to-node benchmarks that find slow nodes

run:
  resources: {time_limit: "20"}
  gpu_configs:
    any_gpu:
      model_configs:
        - {model_size: default, dtypes: [bf16], fallback_dtype: fp16, scales: [1, 2, 4, 8]}
    cpu:
      model_configs:
        - {model_size: default, dtypes: [fp32], scales: [1, 2, 4]}

extra_params:
  matmul_size: {type: int, default: 8192, minimum: 16, help: size of the square matrices}
  matmul_rounds: {type: int, default: 9, minimum: 1, help: number of matmul rounds; each device's median is reported}
  matmul_seconds: {type: float, default: 2, minimum: 0.01, help: length of a matmul round in seconds}
  max_message_mb: {type: int, default: 1024, minimum: 1, help: "largest all-reduce, in MiB"}
  pair_message_mb: {type: int, default: 256, minimum: 1, help: "size of a message between two nodes, in MiB"}
  pair_rounds: {type: int, default: 7, minimum: 0, help: maximum number of other nodes that each node is paired with}
  iterations: {type: int, default: 20, minimum: 1, help: number of times each transfer is repeated}

params_by_gpu:
  cpu: {matmul_size: 256, matmul_rounds: 7, matmul_seconds: 0.5, max_message_mb: 16, pair_message_mb: 8, iterations: 8}

sizes:
  default:
    host_memory_gb_per_rank: 3
