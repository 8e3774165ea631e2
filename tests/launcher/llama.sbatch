#!/bin/bash
# pretrain_llama3.1 8b in bf16, 16 x h100. Rendered by llmb-run VERSION.
#SBATCH --job-name=pretrain_llama3.1_8b_bf16
#SBATCH --account=bench
#SBATCH --partition=gpu
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --mincpus=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=01:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --chdir=/install/workloads/pretrain_llama3.1/experiments/pretrain_llama3.1_8b_bf16_gpus16/0001
#SBATCH --output=/install/workloads/pretrain_llama3.1/experiments/pretrain_llama3.1_8b_bf16_gpus16/0001/slurm-%j.out
#SBATCH --open-mode=append
#SBATCH --export=ALL

cd /install/workloads/pretrain_llama3.1/experiments/pretrain_llama3.1_8b_bf16_gpus16/0001 || exit 1

# Record when this attempt begins and ends, for the result's time breakdown.
now() {
    date +%s.%N | sed 's/\.[^0-9]*$//' # not every date knows %N
}
record_launch() {
    printf '{"job_id": "%s", "began": %s, "ended": %s}\n' \
        "$SLURM_JOB_ID" "$LLMB_LAUNCHED_AT" "$1" >>launches.jsonl
}
LLMB_LAUNCHED_AT=$(now)
export LLMB_LAUNCHED_AT
record_launch null

# Wait for the log filter to finish writing. Give up after 5 s if a leftover process keeps it open.
filter_pid=
finish_log() {
    exec &>/dev/null
    for _ in {1..250}; do
        kill -0 "$filter_pid" || break
        sleep 0.02
    done
}

# Record how the job ended in exit.json, since the scheduler forgets old jobs.
record_exit() {
    printf '{"schema_version": 1, "job_id": "%s", "exit_code": %s, "stop": "%s", "elapsed_s": %d}\n' \
        "$SLURM_JOB_ID" "$1" "$(cat stop 2>/dev/null)" "$SECONDS" >.exit.json &&
        mv .exit.json exit.json
}

# The ranks check for this file after each step. They then save a checkpoint, if enabled, and exit.
request_stop() {
    if [[ ! -e stop ]]; then
        echo "$1" >stop
    fi
}

# Remove leftovers from an earlier attempt.
rm -f stop result.json
trap 'request_stop time_limit' USR1
trap 'request_stop cancelled' USR2
trap 'request_stop terminated' TERM
trap 'record_exit $?; finish_log; record_launch "$(now)"' EXIT
record_exit null # no exit code yet: the job is running

# Send all output through a filter that masks secrets. The filter ignores the signals that stop a
# job, so that the last lines still reach the log.
mask_secrets() {
    trap '' HUP INT TERM USR1 USR2
    PYTHONPATH=/install/.llmb/code/HASH exec "$1" -S -m llmb_run.contract.secrets.log_filter HF_TOKEN
}
for filter_python in python python3; do
    if (mask_secrets "$filter_python") </dev/null &>/dev/null; then
        exec > >(mask_secrets "$filter_python") 2>&1
        filter_pid=$!
        break
    fi
done
if [[ -z $filter_pid ]]; then
    echo "WARNING: $HOSTNAME has no Python 3.9 or later. Secrets in this log are masked when the job ends."
    touch .unmasked
fi

# Mark where this attempt's log begins. An attempt killed by a node failure writes no last line.
if ((${SLURM_RESTART_COUNT:-0} > 0)); then
    printf '\nRESTART: attempt %d\n' "$((SLURM_RESTART_COUNT + 1))"
fi
if ((${SLURM_RESTART_COUNT:-0} > 2)); then
    echo "FAILURE: requeued more often than max_requeues=2 allows"
    exit 1
fi

# The first node hosts the rendezvous. Look it up here, since a container has no scontrol.
head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR=${head_node:?scontrol listed no nodes}

# Jobs may share that node, so derive the port from the job id, and skip any that is in use.
export MASTER_PORT=$((29500 + SLURM_JOB_ID % 3000))
while grep -qs ":$(printf %04X "$MASTER_PORT") " /proc/net/tcp{,6}; do
    ((MASTER_PORT++))
done

# Use the core count of the smallest node, from a list such as 72(x2),36.
node_cpus=$(tr , '\n' <<<"$SLURM_JOB_CPUS_PER_NODE" | sed 's/(.*//' | sort -n | sed -n 1p)

# Split the node's cores equally between its ranks.
export OMP_NUM_THREADS=$((node_cpus > 8 ? node_cpus / 8 : 1))
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=120
export PYTHONUNBUFFERED=1
export HF_HUB_DISABLE_TELEMETRY=1

# Keep using the user's Hugging Face login, even if HF_HOME is changed below.
export HF_TOKEN_PATH=${HF_TOKEN_PATH:-${HF_HOME:-$HOME/.cache/huggingface}/token}
if [[ -z $HF_HOME ]]; then
    export HF_HOME=/install/cache/huggingface
fi

# From the workload, the config and the command line.
export PYTORCH_ALLOC_CONF=expandable_segments:True
export NCCL_IB_HCA='^mlx5_1'
: "${HF_TOKEN?is secret, so it is not in this script; export it before you submit}"

# This runs on every node, and inside the container if there is one.
start_ranks() {
    # Raise the limit on open files: the first node opens three sockets for every rank.
    ulimit -n "$(ulimit -Hn)"
    export PYTHONPATH=/install/.llmb/code/HASH${PYTHONPATH:+:$PYTHONPATH}
    # Keep compiler caches on the node: their file locks are unsafe on a shared file system.
    export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-${TMPDIR:-/tmp}/triton-$UID}
    export TORCHINDUCTOR_CACHE_DIR=${TORCHINDUCTOR_CACHE_DIR:-${TMPDIR:-/tmp}/inductor-$UID}
    local rank_command=(
        python -m torch.distributed.run
        --nnodes=2 --nproc-per-node=8
        --node-rank="$SLURM_NODEID" --master-addr="$MASTER_ADDR" --master-port="$MASTER_PORT"
        /install/.llmb/code/HASH/workload/train.py
        --spec /install/workloads/pretrain_llama3.1/experiments/pretrain_llama3.1_8b_bf16_gpus16/0001/spec.json
    )
    exec "${rank_command[@]}"
}

# Start the ranks in the background, since bash runs no trap during a foreground command.
srun --ntasks-per-node=1 --cpus-per-task="$node_cpus" --export=ALL --kill-on-bad-exit=1 \
    bash -c "$(declare -f start_ranks); start_ranks" &
ranks_pid=$!

# A trapped signal ends `wait` early, so repeat it until the ranks are gone.
while kill -0 "$ranks_pid" 2>/dev/null; do
    wait "$ranks_pid"
    ranks_status=$?
done
# If a signal arrived just as the ranks exited, bash has missed their exit, and `wait` would block
# on the log filter. Otherwise, collect their exit status.
if ! jobs -rp | grep -qx "$ranks_pid"; then
    wait "$ranks_pid"
    ranks_status=$?
fi

if ((ranks_status == 0)); then
    echo SUCCESS
elif [[ -e stop ]]; then
    echo "INTERRUPT: $(<stop)"
    if [[ $(<stop) == cancelled ]]; then
        # Make Slurm record the job as CANCELLED too, not as FAILED.
        record_exit "$ranks_status"
        scancel "$SLURM_JOB_ID"
    fi
else
    echo "FAILURE: exit status $ranks_status"
fi
exit "$ranks_status"
