# PrefEval, for a GPU. It reads a clone of amazon-science/PrefEval in this folder. Its terms are non-commercial.
data:
  choice: {format: prefeval, path: PrefEval/benchmark_dataset, filler: [0, 8, 28, 68]}
  open: {format: prefeval, path: "${data.choice.path}", filler: [8], question: open}
models:
  qwen3-4b:
    kind: assistant
    model: Qwen/Qwen3-4B-Instruct-2507
    max_new_tokens: 300
    judge: {model: Qwen/Qwen3-14B}
  skywork-v2-qwen3-0.6b: {kind: reward, model: Skywork/Skywork-Reward-V2-Qwen3-0.6B}
  longest: {kind: length}
contexts: [none, history, other_user, reminder, few_shot, recall]
output: runs/prefeval
