# Two ways to model a user from their past votes: a factorized reward, and RPM-style reasoning for a small assistant.
# The 16 users hold every mix of four tastes, so any one rule for all of them scores exactly 50%.
data:
  demo:
    format: votes
    path: ${bundled:demo_votes.csv}
    history_share: 0.7
    note: A language model wrote these answers, and the votes follow from made-up tastes. They rank no model.
models:
  factorized: {kind: factorized, embeddings: sentence-transformers/all-MiniLM-L6-v2, bases: [longest]}
  smollm2-135m: {kind: assistant, model: HuggingFaceTB/SmolLM2-135M-Instruct}
  longest: {kind: length}
contexts: [history, other_user, reasoning, "other_user:reasoning"]
context_options:
  reasoning: {model: HuggingFaceTB/SmolLM2-135M-Instruct, k: 1, features: 2, factors: 4, max_history: 8, max_new_tokens: 32}
output: runs/demo-user-models
