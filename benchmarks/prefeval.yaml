# SmolLM2 on 11 of PrefEval's preferences, at three lengths and in three forms. Set data.prefeval.path.
data:
  prefeval: {format: prefeval, path: "???", filler: [0, 3, 10], max_users: 11}
models:
  smollm2-135m: {kind: assistant, model: HuggingFaceTB/SmolLM2-135M-Instruct}
  longest: {kind: length}
contexts: [none, history]
output: runs/prefeval
