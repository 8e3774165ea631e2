# Copy this to your install directory as cluster_config.yaml, or let `llmb-install` write one.
# docs/configuration.md describes every key.
schema_version: 2
llmb_install: ~/llmb          # runs, code and caches; the nodes must see it
# llmb_repo: ~/recipes        # more recipes, beside the bundled ones
scheduler: slurm              # slurm, local or kubeflow
gpu_type: h100                # cpu runs the ranks on CPUs
gpus_per_node: 8
# device_memory_gb: 40        # for a variant, or a GPU that llmb-run does not know

slurm:
  account: my-account
  gpu_partition: gpu
  cpu_partition: cpu          # for post-processing
  gpu_request: gpus-per-node  # gpus-per-node, gres, typed-gres, gpus or none
  # omit: [mem, segment]      # options that your site bans

# resources:                  # for every bundled workload, in place of its own defaults
#   time_limit: 2:00:00

# container:
#   runtime: pyxis            # or apptainer
#   image: registry.example.org#llmb-function-calling:1

# Variables for every job. Secret ones never appear in scripts or records.
environment:
  NCCL_DEBUG: WARN
  # HF_TOKEN: hf_...          # for gated models; then chmod 600 this file

workloads:
  installed:
    - finetune_chess
    - finetune_granite
    - finetune_llama2
    - finetune_qwen
    - inference_serving
    - microbenchmark_nodes
    - microbenchmark_storage
    - pretrain_gpt3
    - pretrain_llama3.1
