# The settings of DeepSeekMath, section 4.2, with the learned reward alone.
# Laid out for one machine with eight 80 GB GPUs, on which each rank takes turns with a vLLM engine.
# Not from the paper: the clip range, the round's length, the reward model's batch and prompt counts,
# and GSM8K alone as data (it used about 144,000 questions related to GSM8K and MATH).
model: {name: deepseek-ai/deepseek-math-7b-instruct}
data:
  train: {dataset: openai/gsm8k, subset: main, split: train}
  test: {dataset: openai/gsm8k, subset: main, split: test}
rounds: 3
steps_per_round: 460
prompts_per_step: 16  # Times 64 outputs, a batch of 1,024.
sampling:
  engine: vllm
  group_size: 64
  max_new_tokens: 1024
  temperature: 1.0
  replicas: 8
  vllm: {gpu_memory_utilization: 0.6}
rewards:
  - {kind: reward_model, weight: 1.0}
algorithm: {name: grpo, kl_coef: 0.04, clip: 0.2, updates_per_batch: 1}
optimizer: {learning_rate: 1e-6}
reward_model:
  name: deepseek-ai/deepseek-math-7b-base
  learning_rate: 2e-5
  replay_fraction: 0.1
  batch_size: 128
  initial_prompts: 2048
  heldout_prompts: 64
learner: {processes: 8, token_budget: 4096, activation_checkpointing: true}
ray: {cpus_per_worker: 8}
evaluation: {max_prompts: 1319}
