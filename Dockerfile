# An image for the jobs of a Docker or a Kubernetes work pool. See docs/guides/prefect-ui.md#docker-and-kubernetes.
# torch's and vLLM's wheels bring their CUDA libraries. The driver comes from the host.
FROM python:3.11-slim

# Triton compiles its kernels when they first run, and bubblewrap is the sandbox for the policy's code.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends build-essential bubblewrap \
    && rm -rf /var/lib/apt/lists/*

COPY . /opt/grpo-flow
RUN pip install --no-cache-dir "/opt/grpo-flow[vllm,s3,lora]" --constraint /opt/grpo-flow/constraints-vllm.txt

ENV GRPO_FLOW_CACHE=/cache/grpo-flow HF_HOME=/cache/huggingface
# Build your own image from this one, and copy your configs and reward functions to this folder.
WORKDIR /job
