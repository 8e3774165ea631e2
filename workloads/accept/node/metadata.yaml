general:
  workload: node
  workload_type: accept
  framework: pytorch
  description: "A stage of accept: each node's inventory, health, devices and storage"

run:
  process_group: false
  launch_script: check.py
  resources: {time_limit: "20", max_requeues: 0}
  gpu_configs:
    any_gpu:
      model_configs:
        - {model_size: default, dtypes: [bf16], fallback_dtype: fp16, scales: [1], by_name_only: true}
    cpu:
      model_configs:
        - {model_size: default, dtypes: [fp32], scales: [1], by_name_only: true}

modules: {torch: }

extra_params:
  matmul_size: {type: int, default: 8192, minimum: 16, help: size of the square matrices}
  matmul_seconds: {type: float, default: 30, minimum: 0.01, help: length of the matmul test in seconds}
  copy_mb: {type: int, default: 1024, minimum: 1, help: "size of each copy, in MiB"}
  copy_seconds: {type: float, default: 1, minimum: 0.01, help: length of each copy test in seconds}
  all_reduce_mb: {type: int, default: 1024, minimum: 1, help: "size of the node's all-reduce, in MiB"}
  iterations: {type: int, default: 20, minimum: 1, help: number of times each collective is repeated}
  storage_mb: {type: int, default: 256, minimum: 0, help: "data that each node writes and reads, in MiB; 0 skips the storage test"}
  burn_in_s: {type: int, default: 0, minimum: 0, help: "if set, run a burn-in for this many seconds instead of the usual tests"}
  device_timeout_s: {type: int, default: 120, minimum: 1, changes_work: false, help: extra seconds to wait for a device before it times out}

params_by_gpu:
  cpu:
    matmul_size: 256
    matmul_seconds: 12
    copy_mb: 64  # a copy that fits in the shared cache runs up to three times as fast, on and off
    copy_seconds: 2
    all_reduce_mb: 8
    storage_mb: 32
    device_timeout_s: 30
    hang_timeout_s: 90

sizes:
  default:
    host_memory_gb_per_rank: 4
