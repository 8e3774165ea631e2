general:
  workload: storage
  workload_type: microbenchmark
  framework: pytorch
  description: Writes, reads and small files from each node and from all at once, which find slow and broken mounts

run:
  process_group: false
  launch_script: check.py
  resources: {time_limit: "60", max_requeues: 0}
  gpu_configs:
    any_gpu: &sizes
      model_configs:
        - {model_size: default, dtypes: [fp32], scales: [1], by_name_only: true}
    cpu: *sizes

extra_params:
  path: {type: str, default: install, folders: true, help: "the folders to test, separated by colons"}
  storage_seconds: {type: float, default: 3, minimum: 0.01, maximum: 600, help: "length of a node's turn, and of each test of small files, in seconds"}
  storage_total_seconds: {type: float, default: 15, minimum: 0.01, maximum: 3600, help: length of the write and of the read from all nodes at once}
  storage_turns: {type: int, default: 16, minimum: 1, help: "with more nodes than this, several share a turn"}
  storage_streams: {type: int, default: 0, minimum: 0, maximum: 256, help: streams on each node; 0 is one for each rank}
  storage_block_mb: {type: int, default: 16, minimum: 1, maximum: 256, help: "size of each read and write, in MiB"}
  storage_max_gb: {type: float, default: 64, minimum: 0.001, help: the most that one node's files take}
  storage_timeout_s: {type: float, default: 60, minimum: 0.1, changes_work: false, help: a mount counts as hung once it is this many seconds overdue}
  cold_import: {type: bool, default: true, help: whether to time a cold import of torch}
  cold_import_s: {type: float, default: 20, minimum: 0, changes_work: false, help: a slower import gets a warning}
  gather_s: {type: float, default: 120, minimum: 0.1, changes_work: false, help: seconds to wait for one more node to start}
  meeting_dir: {type: str, default: none, changes_work: false, help: "set by accept: a folder in which its jobs find each other"}
  meeting_size: {type: int, default: 0, minimum: 0, changes_work: false, help: "set by accept: the nodes of all its jobs"}

params: {hang_timeout_s: 3300}
params_by_gpu:
  cpu:
    storage_seconds: 2
    storage_total_seconds: 5
    storage_block_mb: 4
    storage_max_gb: 1
    storage_timeout_s: 30
    cold_import_s: 120
    gather_s: 30

sizes:
  default:
    host_memory_gb_per_rank: 1
