# SmolLM2 judges with the reasoning context: forwhom run benchmarks/reasoning_llmfao.yaml data.llmfao.path=FOLDER
data:
  llmfao: {format: llmfao, path: "???", max_users: 6, history_share: 0.7}
models:
  smollm2-135m: {kind: judge, model: HuggingFaceTB/SmolLM2-135M-Instruct}
  longest: {kind: length}
contexts: [reasoning, "other_user:reasoning"]
context_options:
  reasoning:
    {model: HuggingFaceTB/SmolLM2-135M-Instruct, k: 1, features: 2, factors: 4, max_history: 5, max_characters: 300, max_new_tokens: 32}
output: runs/reasoning-llmfao
