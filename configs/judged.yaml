# distilgpt2 learns to write positive reviews from a reward model, which learns from a judge that sees a
# tenth of the rollouts. Sized for two CPU cores. See docs/reference/labels.md.
model: {name: distilbert/distilgpt2}
data: {train: {task: reviews}}
judge: grpo_flow.configs.example_judges:is_positive
labels: {share: 0.1, per_group: 2}
rounds: 4
steps_per_round: 25
prompts_per_step: 4
sampling: {group_size: 8, max_new_tokens: 14}
# The reward is the chance that the judge approves. dr_grpo does not divide by its spread, so the policy is
# pushed less where the reward model sees little difference.
rewards: [{kind: reward_model, sigmoid: true}]
algorithm: {name: dr_grpo, kl_coef: 0.08}
optimizer: {learning_rate: 2e-5}
reward_model:
  name: sentence-transformers/all-MiniLM-L6-v2
  loss: pointwise
  learning_rate: 1e-4
  head_learning_rate: 2e-3
  label_smoothing: 0.2
  schedule: linear
  epochs: 2
  batch_size: 8
  refresh_steps: 5
  heldout_share: 0.1
evaluation: {samples: 4}
