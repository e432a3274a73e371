# Four scorers through the benchmark, Best-of-N, PPO and the correlation, on two CPU cores.
# The gold is a small judge that is told each user's persona. It shows the method at work, and ranks no model.
data:
  demo:
    format: pairs
    path: ${bundled:demo.jsonl}
    users: ${bundled:demo_users.jsonl}
    segments: [taste]
    note: A language model wrote these users, answers and labels. They show the tool at work and rank no model.
models:
  smollm2-135m: {kind: likelihood, model: HuggingFaceTB/SmolLM2-135M-Instruct, per_token: true}
  judge-135m: {kind: judge, model: HuggingFaceTB/SmolLM2-135M-Instruct, pointwise: true}
  minilm: {kind: reward, model: cross-encoder/ms-marco-MiniLM-L6-v2}
  longest: {kind: length}
contexts: [persona, history]
probes:
  policy: {model: HuggingFaceTB/SmolLM2-135M-Instruct, max_new_tokens: 16}
  gold: {kind: judge, model: HuggingFaceTB/SmolLM2-360M-Instruct, pointwise: true}
  max_users: 10
  best_of_n: {n: 4, contexts: [persona]}
  ppo: {held_out: 0.4, steps: 4, batch_size: 4, mini_batch_size: 8, learning_rate: 5.0e-4, evaluations: 1}
output: runs/demo-probes
