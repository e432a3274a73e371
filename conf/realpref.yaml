# RealPref, for a GPU. It reads a clone of GG14127/RealPref in this folder.
data:
  choice: {format: realpref, path: RealPref/test_data, configs: [mix_0_0, mix_5_0, mix_10_0]}
  true_false: {format: realpref, path: "${data.choice.path}", question: true_false}
  open:
    format: realpref
    path: ${data.choice.path}
    question: open
    note: The rubric is forwhom's own, so these grades cannot be compared with the paper's.
models:
  qwen3-4b:
    kind: assistant
    model: Qwen/Qwen3-4B-Instruct-2507
    judge: {model: Qwen/Qwen3-14B}
  longest: {kind: length}
contexts: [none, history, other_user, reminder, few_shot, recall]
output: runs/realpref
