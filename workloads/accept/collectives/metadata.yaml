general:
  workload: collectives
  workload_type: accept
  framework: pytorch
  description: "A stage of accept: four collectives over all ranks, with their results checked"

run:
  resources: {time_limit: "20", max_requeues: 0}
  gpu_configs:
    any_gpu:
      model_configs:
        - {model_size: default, dtypes: [fp32], scales: [2], by_name_only: true}
    cpu:
      model_configs:
        - {model_size: default, dtypes: [fp32], scales: [2], by_name_only: true}

extra_params:
  collective_mb: {type: int, default: 1024, minimum: 1, help: "size of each rank's data, in MiB"}
  iterations: {type: int, default: 10, minimum: 1, help: number of times each collective is repeated}

params: {hang_timeout_s: 300}
params_by_gpu:
  cpu: {collective_mb: 4, iterations: 3, hang_timeout_s: 60}

sizes:
  default:
    host_memory_gb_per_rank: 3
