# SmolLM2-135M-Instruct on one-line word problems. Sized for two CPU cores.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data:
  train: {task: word_problems, size: 1000}
  test: {task: word_problems, size: 100}
rounds: 3
steps_per_round: 9
prompts_per_step: 4
# At 1.0 the first right answers come late. At 0.7 half the seeds settle on always adding, and explore no more.
sampling: {group_size: 8, max_new_tokens: 24, temperature: 0.9}
rewards:
  - {kind: math_answer, weight: 1.0}
  - {kind: reward_model, weight: 0.5, sigmoid: true}
  - {kind: length, weight: 0.2, target: 16}  # Gives signal while nearly every output is cut off, and so wrong.
optimizer: {learning_rate: 2e-5, schedule: linear, decay_steps: 27, final_fraction: 0.25}
reward_model:
  name: sentence-transformers/all-MiniLM-L6-v2
  learning_rate: 1e-4
  epochs: 2
  initial_prompts: 0  # The starting model is almost never right, so its samples would make no pairs.
  heldout_prompts: 8
learner: {token_budget: 1024}
evaluation: {max_prompts: 100}
