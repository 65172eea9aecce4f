# SmolLM2-135M-Instruct on one-line word problems. Sized for two CPU cores.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data:
  train: {task: word_problems, size: 1000}
  test: {task: word_problems, size: 100}
rounds: 3
steps_per_round: 8
prompts_per_step: 4
sampling: {group_size: 8, max_new_tokens: 24, temperature: 1.0}
rewards:
  - {kind: math_answer, weight: 1.0}
  - {kind: reward_model, weight: 0.5, sigmoid: true}
optimizer: {learning_rate: 2e-5}
reward_model:
  name: sentence-transformers/all-MiniLM-L6-v2
  learning_rate: 1e-4
  epochs: 2
  initial_prompts: 24
  heldout_prompts: 8
learner: {token_budget: 512}
evaluation: {max_prompts: 100}
