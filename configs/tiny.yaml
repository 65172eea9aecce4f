# A two-layer model made on the spot, for tests and for trying things out. Needs no network.
model: {name: "scratch:64x2"}
data:
  train: {task: sums_with_slips}
  test: {task: sums}
sft: {steps: 500, batch_size: 8, learning_rate: 4e-3}  # It learns to add, and its teacher's slips too.
rounds: 3
steps_per_round: 4
prompts_per_step: 8
sampling: {engine: torch, group_size: 8, max_new_tokens: 28, temperature: 1.0}
rewards:
  - {kind: math_answer, weight: 1.0}
  - {kind: reward_model, weight: 0.25, sigmoid: true}
optimizer: {learning_rate: 2e-4}
reward_model: {learning_rate: 1e-3, initial_prompts: 48, heldout_prompts: 32}  # Too small to check a sum: its AUC stays near chance.
process: {completions: 4, max_outputs: 64}
learner: {token_budget: 512}
evaluation: {max_prompts: 128}
checkpoint: {every_steps: 2}
