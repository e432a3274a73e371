# SmolLM2 on 20 of PrefEval's preferences, at three lengths and in three forms. Set data.prefeval.path.
data:
  prefeval: {format: prefeval, path: "???", filler: [0, 3, 10], max_users: 20}
models:
  smollm2-135m: {kind: assistant, model: HuggingFaceTB/SmolLM2-135M-Instruct}
  longest: {kind: length}
contexts: [none, history, other_user]
output: runs/prefeval
