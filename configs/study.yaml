# The set-up of benchmarks/study.py: a small model whose warm start leaves room to improve. Needs no network.
model: {name: "scratch:64x2"}
data:
  train: {task: sums_with_slips}
  test: {task: sums}
sft: {steps: 700, batch_size: 8, learning_rate: 4e-3}
rounds: 3
steps_per_round: 10
prompts_per_step: 12
sampling: {engine: torch, group_size: 8, max_new_tokens: 28, temperature: 1.0}
optimizer: {learning_rate: 3e-4}
reward_model: {learning_rate: 1e-3, epochs: 2, batch_size: 32, initial_prompts: 256, heldout_prompts: 32}
process: {completions: 4, max_outputs: 256}
evaluation: {max_prompts: 263, samples: 4}
checkpoint: {every_steps: 0}
