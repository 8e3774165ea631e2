general:
  workload: reach
  workload_type: accept
  framework: pytorch
  description: "A stage of accept: which nodes reach which, with small and full-size packets"

run:
  process_group: false
  launch_script: check.py
  resources: {time_limit: "20", max_requeues: 0}
  gpu_configs:
    any_gpu: &sizes
      model_configs:
        - {model_size: default, dtypes: [fp32], scales: [1], by_name_only: true}
    cpu: *sizes

extra_params:
  nodes: {type: str, default: none, help: "all the nodes that take part, in this job or in others"}
  meeting_dir: {type: str, default: none, help: a folder in which the nodes find each other}
  address: {type: str, default: "{host}", help: "a node's address, in which {host} stands for its name"}
  meeting_s: {type: float, default: 15, minimum: 0.1, changes_work: false, help: seconds to wait for one more node to start}
  probe_s: {type: float, default: 18, minimum: 0.1, changes_work: false, help: seconds after which a path counts as broken}

params: {hang_timeout_s: 600}
params_by_gpu:
  cpu: {hang_timeout_s: 120}

sizes:
  default:
    host_memory_gb_per_rank: 1
