# Qwen2.5-0.5B-Instruct on GSM8K, for one GPU of 40 GB or more, with the `vllm` extra.
model: {name: Qwen/Qwen2.5-0.5B-Instruct}
data:
  train: {dataset: openai/gsm8k, subset: main, split: train}
  test: {dataset: openai/gsm8k, subset: main, split: test}
  system_prompt: 'Reason step by step, and put the final answer in \boxed{}.'
  max_prompt_tokens: 512
rounds: 3
steps_per_round: 100
prompts_per_step: 32
sampling: {engine: vllm, group_size: 8, max_new_tokens: 512, temperature: 1.0}
rewards:
  - {kind: math_answer, weight: 1.0}
  - {kind: reward_model, weight: 0.25, sigmoid: true}
algorithm: {name: grpo, kl_coef: 0.04}
optimizer: {learning_rate: 2e-6, warmup_steps: 10}
reward_model: {learning_rate: 1e-5, batch_size: 32, initial_prompts: 1024, heldout_prompts: 128}
learner: {token_budget: 4096}
evaluation: {max_prompts: 1319}
