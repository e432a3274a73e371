# SmolLM2 with the reasoning context on made-up files in LaMP's layout: forwhom run benchmarks/reasoning_lamp.yaml
data:
  tags: {format: lamp, task: 2, path: tests/fixtures/lamp/LaMP_2, note: Made-up data.}
  stars: {format: lamp, task: 3, path: tests/fixtures/lamp/LaMP_3, note: Made-up data.}
  titles: {format: lamp, task: 5, path: tests/fixtures/lamp/LaMP_5, note: Made-up data.}
models:
  smollm2-135m: {kind: assistant, model: HuggingFaceTB/SmolLM2-135M-Instruct, max_new_tokens: 20}
  longest: {kind: length}
contexts: [none, retrieved, summary, reasoning, "other_user:reasoning"]
context_options:
  retrieved: {k: 3}
  summary: {model: HuggingFaceTB/SmolLM2-135M-Instruct, max_new_tokens: 48}
  reasoning: {model: HuggingFaceTB/SmolLM2-135M-Instruct, features: 3, factors: 4, max_new_tokens: 40}
primary: {context: reasoning}
output: runs/reasoning-lamp
