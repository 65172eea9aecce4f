# SmolLM2-135M-Instruct learns to call a calculator for products that it cannot do alone. Sized for two CPU
# cores. See docs/reference/tools.md.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, chat_template: chatml_tools}
data:
  train: {task: products_with_calls, size: 1000}
  test: {task: products, size: 40}
tools: ["grpo_flow.configs.example_tools:calculate"]
# The warm start shows the form of a call, in one example in four. The others answer directly, and rightly.
sft: {steps: 14, batch_size: 8, learning_rate: 1.5e-4}
rounds: 1
steps_per_round: 8
prompts_per_step: 3
sampling: {group_size: 8, max_new_tokens: 90, max_turns: 2}
rewards: [{kind: math_answer}]
algorithm: {kl_coef: 0}
optimizer: {learning_rate: 2e-5}
evaluation: {max_prompts: 40, samples: 1}
