# A reward model and a judge on half of the bundled sample, with a planner that guesses what each user wants.
data:
  demo:
    format: pairs
    path: ${bundled:demo.jsonl}
    users: ${bundled:demo_users.jsonl}
    segments: [taste]
    max_users: 12
    note: A language model wrote these users, answers and labels. They show the tool at work and rank no model.
models:
  judge: {kind: judge, model: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: float32}
  minilm: {kind: reward, model: cross-encoder/ms-marco-MiniLM-L6-v2}
  longest: {kind: length}
contexts: [none, history, planner, other_user]
context_options:
  planner: {model: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: float32, aspects: 3, max_new_tokens: 40}
output: runs/demo-judges
