# Small real models on a bundled suite, with all three kinds of question. Each option is right for a quarter
# of the users, so a model that is told nothing about the user scores exactly 25% on multiple choice.
data:
  choice:
    format: long_horizon
    path: ${bundled:long_horizon}
    lengths: [0, 1000]
    note: A language model wrote these users, sessions and labels. They show the tool at work and rank no model.
  true_false:
    format: long_horizon
    path: ${bundled:long_horizon}
    question: true_false
    lengths: [0]
    expressions: [direct, experience]
  open:
    format: long_horizon
    path: ${bundled:long_horizon}
    question: open
    lengths: [0]
    expressions: [direct]
    note: The judge is far too small to be trusted, and it grades its own answers.
models:
  smollm2-135m:
    kind: assistant
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    max_new_tokens: 32
    judge: {model: HuggingFaceTB/SmolLM2-135M-Instruct}
  minilm: {kind: reward, model: cross-encoder/ms-marco-MiniLM-L6-v2}
  longest: {kind: length}
contexts: [none, history, other_user, reminder]
output: runs/demo-long-horizon
