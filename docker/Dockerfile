# Images with the workloads' libraries. llmb-run's own code travels with each job.
#   docker build --target function-calling --tag REGISTRY/llmb-function-calling:1 docker
ARG BASE=nvcr.io/nvidia/pytorch:26.08-py3

FROM ${BASE} AS base
COPY install-libraries.sh /usr/local/bin/install-libraries
RUN install-libraries 'transformers>=4.57' 'datasets>=4.0' 'peft>=0.18' 'tensorboard>=2.18'
WORKDIR /workspace

FROM base AS chess
RUN install-libraries 'chess>=1.11'

FROM base AS function-calling
RUN install-libraries 'bitsandbytes>=0.49'

FROM base AS mpi
# Kubeflow starts the ranks of other nodes through sshd.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends openssh-client openssh-server \
    && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_*
RUN install-libraries 'mpi4py>=4.1'
