# Three extractions of the same made-up histories: forwhom run benchmarks/reasoning_agreement.yaml
data:
  tags: {format: lamp, task: 2, path: tests/fixtures/lamp/LaMP_2, note: Made-up data.}
models:
  longest: {kind: length}
contexts: [greedy, sampled, larger]
context_options:
  greedy: &small {kind: reasoning, model: HuggingFaceTB/SmolLM2-135M-Instruct, up_to: factors, features: 3, factors: 4, max_new_tokens: 40}
  sampled: {<<: *small, temperature: 0.7, seed: 1}
  larger: {<<: *small, model: HuggingFaceTB/SmolLM2-360M-Instruct}
output: runs/reasoning-agreement
